"""What a network's edges compute on data."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..layer import PUKANLayer
from ..network import PUKAN
from .pruned import PrunedPUKAN

_CHUNK = 2**22  # edge values held at a time


def layer_inputs(model: PUKAN, x: Tensor) -> Iterator[tuple[PUKANLayer, Tensor]]:
    """Each layer with what it receives, without gradients."""
    x = model.used_columns(x) if isinstance(model, PrunedPUKAN) else x
    for layer in model._layers:
        yield layer, x
        with torch.no_grad():
            x = layer(x)


@torch.no_grad()
def edge_deviations(layer: PUKANLayer, inputs: Tensor) -> Tensor:
    """(out, in): each edge's standard deviation over the rows."""
    pieces = inputs.split(max(1, _CHUNK // (layer.in_features * max(layer.out_features, layer.num_centers))))
    mean = sum(layer.edges(piece).float().sum(0) for piece in pieces) / len(inputs)
    return (torch.as_tensor(sum((layer.edges(piece) - mean).square().sum(0) for piece in pieces)) / len(inputs)).sqrt()


def edge_strengths(model: PUKAN, x: Tensor) -> list[Tensor]:
    """For each layer, (out, in): each edge's share of the outputs' variation. Each output has 1, and a node passes
    what it has to its incoming edges, in proportion to how much they vary."""
    strengths: list[Tensor] = []
    for layer, inputs in reversed(list(layer_inputs(model, x))):
        deviations = edge_deviations(layer, inputs)
        shares = (deviations / deviations.sum(1, keepdim=True)).nan_to_num(0)
        strengths.insert(0, shares * strengths[0].sum(0).unsqueeze(1) if strengths else shares)
    return strengths
