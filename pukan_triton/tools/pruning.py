"""A smaller network with the same error."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import modes
from ..layer import PUKANLayer
from ..network import PUKAN
from ..training import data
from ..training.calls import regression
from ..training.conditions import mean_squares
from ..training.data import Table
from ..training.history import Budget
from ..training.run import train
from .pruned import PrunedPUKAN, columns_read  # older pickles look for the class here
from .strengths import edge_strengths, layer_inputs

_SLACK = 1.05  # the error may grow by this factor, which chance alone can cause
_STEPS = 40  # of one refit


@torch.inference_mode(False)
def prune(
    model: PUKAN,
    x: Any,
    y: Any,
    *,
    tolerance: float = 1e-4,
    validation: float | tuple[Any, Any] = 0.1,
    progress: bool = True,
) -> PrunedPUKAN:
    """A refitted copy of a trained network, without the hidden nodes and inputs that it can do without.

    The copy takes the same x as the model. Its `widths` and `inputs` say what is left.

    Args:
        model: the trained `PUKAN`. It is left unchanged.
        x, y: the data, as for `fit`.
        tolerance: each output's held-out error may grow by 5%, or up to this share of its standard deviation.
        validation: the share of the rows that is held out, or a pair (x, y).
        progress: whether to show the widths so far, on stderr.
    """
    training, held_out = checked_split("prune", model, x, y, validation, tolerance)
    with tqdm(unit=" refits", disable=not progress) as bar:
        return pruned(model, training, held_out, tolerance, bar).train(model.training)


def checked_split(name: str, model: PUKAN, x: Any, y: Any, validation: Any, tolerance: float) -> tuple[Table, Table]:
    if not isinstance(model, PUKAN):
        raise TypeError(f"{name} takes a PUKAN; got {type(model).__name__}")
    if not all(isinstance(layer.weight, nn.Parameter) for layer in model._layers):
        raise ValueError(f"{name} cannot change a parametrized or masked weight: make it permanent first")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must not be negative; got {tolerance}")
    training, held_out = data.split(model, x, y, validation)
    if not len(held_out.x):
        raise ValueError(f"{name} needs held-out rows: give at least 20 rows and a validation share, or a pair (x, y)")
    if training.x.dim() != 2:
        raise ValueError(f"x must have shape (rows, inputs); got {tuple(training.x.shape)}")
    return training, held_out


def refit(model: nn.Module, training: Table, held_out: Table, goal: float = 0.0, steps: int = _STEPS) -> Tensor:
    """Train briefly, and return each output's held-out error."""
    task = regression(training, held_out)
    if train(model, task, Budget(None, steps), restarts=0, progress=False, goal=goal).stopped == "interrupted":
        raise KeyboardInterrupt
    with modes.evaluating(model):
        return mean_squares(model, task.validation).sqrt()


def _copy(model: PUKAN) -> PrunedPUKAN:
    width = model.original_width if isinstance(model, PrunedPUKAN) else model.widths[0]
    return PrunedPUKAN(copy.deepcopy(model._layers), columns_read(model), width)


@torch.no_grad()
def one_output(model: PUKAN, output: int) -> PrunedPUKAN:
    """A copy without the others."""
    single = _copy(model)
    single.layers[-1] = _part(single._layers[-1], slice(output, output + 1), slice(None))
    return single


def pruned(model: PUKAN, training: Table, held_out: Table, tolerance: float, bar: tqdm) -> PrunedPUKAN:
    small = _copy(model).requires_grad_().eval()
    error = refit(small, training, held_out, goal=tolerance)
    if error.max() > tolerance:
        # The model may have been trained on the held-out rows. A new one shows what its error on unseen rows is.
        error = refit(_restarted(small), training, held_out).clamp(error, 1.5 * error)
    limit = (_SLACK * error).clamp(min=tolerance)

    def first_that_holds(candidates: Iterator[PrunedPUKAN]) -> PrunedPUKAN | None:
        for candidate in candidates:
            bar.update()
            if (refit(candidate, training, held_out, goal=float(limit.min()) / len(limit) ** 0.5) <= limit).all():
                bar.set_postfix_str(f"widths {candidate.widths}")
                return candidate
        return None

    sample, before = training.x[:1024], None
    while small.widths != before:  # an input can become useless once the nodes that cancelled it are gone
        before = small.widths
        for depth in range(len(small.layers)):
            strengths = edge_strengths(small, sample)[depth].sum(0)
            # Try half of the hidden nodes at once, but of the inputs only the weak ones. Halve that on each failure.
            weak = int((strengths < 0.1 * strengths.mean()).sum())
            count = len(strengths) // 2 if depth else max(weak, 1)
            while 0 < count < small.widths[depth]:
                smaller = first_that_holds(_candidates(small, depth, count, sample))
                small = smaller or small
                count = min(count, small.widths[depth] - 1) if smaller else count // 2
    refit(small, training, held_out)
    return small


def _candidates(model: PrunedPUKAN, depth: int, count: int, x: Tensor) -> Iterator[PrunedPUKAN]:
    """Without the `count` weakest inputs of one layer; then the same from new weights, since a refit can be stuck."""
    kept = edge_strengths(model, x)[depth].sum(0).argsort()[count:].sort().values
    yield (smaller := _keeping(model, depth, kept, x))
    if depth:
        yield _restarted(smaller)


def _restarted(model: PrunedPUKAN) -> PrunedPUKAN:
    fresh = copy.deepcopy(model)
    fresh.reset_parameters()
    return fresh


@torch.no_grad()
def _keeping(model: PrunedPUKAN, depth: int, kept: Tensor, x: Tensor) -> PrunedPUKAN:
    """A copy in which layer `depth` has only these inputs."""
    layers, (old, inputs) = copy.deepcopy(model._layers), list(layer_inputs(model, x))[depth]
    layers[depth] = new = _part(old, slice(None), kept)
    lost = (old(inputs) - new(inputs[:, kept])).mean(0)  # the removed edges' constants move to the others
    new.weight += (lost / new.features(inputs[:, kept]).sum((1, 2)).mean()).view(-1, 1, 1)
    if depth:
        layers[depth - 1] = _part(layers[depth - 1], kept, slice(None))
    columns = model.inputs if depth else model.inputs[kept]
    return PrunedPUKAN(layers, columns.tolist(), model.original_width).eval()


def _part(layer: PUKANLayer, outputs: Tensor | slice, inputs: Tensor | slice) -> PUKANLayer:
    weight, grid = layer.weight[outputs][:, inputs], layer.grid
    domain = torch.stack(grid.bounds(), 1).expand(layer.in_features, 2)
    part = PUKANLayer(
        weight.shape[1],
        weight.shape[0],
        **{**vars(grid), "domain": domain[inputs.cpu() if isinstance(inputs, Tensor) else inputs]},
        base_activation=copy.deepcopy(layer.base_activation),
        bias=layer.bias is not None,
        init=layer.init,
        backend=layer.backend,
        device=weight.device,
        dtype=weight.dtype,
    )
    part._lines = layer._lines
    part.weight.copy_(weight)
    if part.base_weight is not None and layer.base_weight is not None:
        part.base_weight.copy_(layer.base_weight[outputs][:, inputs])
    if part.bias is not None and layer.bias is not None:
        part.bias.copy_(layer.bias[outputs])
    return part
