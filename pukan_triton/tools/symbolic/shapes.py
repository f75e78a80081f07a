"""Networks whose edges may be formulas, as trees of sampled values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...fitting.least_squares import on_host
from ...layer import PUKANLayer
from ...network import PUKAN
from ...training.data import Table
from ..pruned import PrunedPUKAN
from ..pruning import refit
from ..strengths import edge_strengths, layer_inputs


@dataclass(eq=False)
class Edge:
    source: "Node"
    values: np.ndarray
    strength: float  # its share of the output's variation


@dataclass(eq=False)
class Node:
    """An input column; or the offset plus the sum, or product, of its edges."""

    values: np.ndarray
    column: int | None = None
    edges: Sequence[Edge] = ()
    multiplies: bool = False

    @property
    def offset(self) -> float:
        combine = np.prod if self.multiplies else np.sum
        return float(np.mean(self.values - combine([edge.values for edge in self.edges], axis=0)))

    def all_edges(self) -> list[Edge]:
        return list(dict.fromkeys(e for edge in self.edges for e in (*edge.source.all_edges(), edge)))


class Product(nn.Module):
    """An offset plus the product of a curve for each input, perhaps inside one more. A KAN has no short form of it."""

    def __init__(self, columns: Sequence[int], like: Tensor) -> None:
        super().__init__()
        self.columns, self.offset = columns, nn.Parameter(like.new_zeros(1))
        self.factors = nn.ModuleList(PUKANLayer(1, 1, device=like.device, dtype=like.dtype) for _ in columns)
        self.outer: nn.Module = nn.Identity()
        with torch.no_grad():
            for weight in self.factors.parameters():
                weight.mul_(0.5).add_(1)

    def factor_values(self, x: Tensor) -> list[Tensor]:
        return [factor(x[:, column : column + 1]) for factor, column in zip(self.factors, self.columns, strict=True)]

    def inner(self, x: Tensor) -> Tensor:
        first, *others = self.factor_values(x)
        for other in others:
            first = first * other
        return first + self.offset

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(x))

    @torch.no_grad()
    def add_outer_curve(self, x: Tensor) -> "Product":
        """It starts as the identity."""
        lo, hi = map(float, self.inner(x).aminmax())
        margin = 0.3 * (hi - lo) or 1
        self.outer = outer = PUKANLayer(1, 1, domain=(lo - margin, hi + margin), device=x.device, dtype=x.dtype)
        outer.weight.copy_(torch.linspace(lo - margin, hi + margin, outer.num_centers))
        return self


class Exponential(nn.Module):
    """± exp of a sum of curves. That covers any power law, and a curve inside an exponential even with one input."""

    def __init__(self, inner: PrunedPUKAN, sample: Table) -> None:
        super().__init__()
        logarithms = Table(sample.x, sample.y.abs().log())
        refit(inner, logarithms, logarithms)
        self.inner, self.sign = inner, float(sample.y[0].sign())

    def forward(self, x: Tensor) -> Tensor:
        return self.sign * self.inner(x).exp()


def shapes(small: PrunedPUKAN, sample: Table) -> Iterator[nn.Module]:
    """The pruned network, and simpler ones to be trained afresh. Those with fewer edges come first."""
    columns, x = small.inputs.tolist(), sample.x

    def network(*hidden: int) -> PrunedPUKAN:
        layers = PUKAN([len(columns), *hidden, 1], device=x.device, dtype=x.dtype)._layers
        return PrunedPUKAN(layers, columns, small.original_width)

    yield network()
    if len(columns) > 1:
        yield (product := Product(columns, x))
        if max(small.widths[1:]) > 1:
            yield network(1)
            yield product.add_outer_curve(x)
    if (sample.y > 0).all() or (sample.y < 0).all():
        yield Exponential(network(), sample)
    yield small


@torch.no_grad()
def tree_of(model: nn.Module, x: Tensor, weakest: float) -> Node:
    """Without the edges of less than this strength."""
    if isinstance(model, Product):
        leaves = [Node(_array(x[:, column]), column) for column in model.columns]
        edges = [Edge(node, _array(values), 1) for node, values in zip(leaves, model.factor_values(x), strict=True)]
        inner, output = Node(_array(model.inner(x)), edges=edges, multiplies=True), _array(model(x))
        return inner if isinstance(model.outer, nn.Identity) else Node(output, edges=[Edge(inner, output, 1)])
    if isinstance(model, Exponential):
        return Node(output := _array(model(x)), edges=[Edge(tree_of(model.inner, x, weakest), output, 1)])
    assert isinstance(model, PrunedPUKAN)
    nodes = [Node(_array(x[:, column]), column) for column in model.inputs.tolist()]
    for (layer, inputs), strengths in zip(layer_inputs(model, x), edge_strengths(model, x), strict=True):
        curves, outputs = layer.edges(inputs), layer(inputs)
        nodes = [
            Node(
                _array(outputs[:, o]),
                edges=[
                    # A node with one edge is only a change of variable, so the two curves around it are one.
                    Edge(source.edges[0].source if len(source.edges) == 1 else source, _array(curves[:, o, i]), share)
                    for i, (source, share) in enumerate(zip(nodes, strengths[o].tolist(), strict=True))
                    if share > weakest
                ],
            )
            for o in range(layer.out_features)
        ]
    return nodes[0]


def _array(values: Tensor) -> np.ndarray:
    return on_host(values).flatten().numpy()
