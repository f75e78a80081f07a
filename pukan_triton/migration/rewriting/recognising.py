"""Finding bases in a graph: nodes that hold several functions of each element of some tensor z.

The operations of a candidate must be of the few kinds that its family is written with. Those hide no thresholds, so a
formula that agrees on probe values in float64 agrees everywhere. Tensors that place the features are never copied out:
the kernels get them from the layer at every call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import graph
from .bumps import as_waves_or_bumps
from .graph import (
    ARITHMETIC,
    COMPARISONS,
    JOINS,
    LAYOUT,
    SELECTIONS,
    SMOOTH,
    SUMS,
    Node,
    ancestors,
)
from .polynomials import as_polynomials
from .probing import Candidate, Expansion
from .splines import as_splines

_CURVES = SMOOTH | COMPARISONS | {"pow", "square", "relu", "silu", "gelu", "softplus", "softmax", "log", "atan", "erf"}
_ELEMENTWISE = ARITHMETIC | SELECTIONS | JOINS | _CURVES | {"sum"}
_LARGE = 100


class Findings(NamedTuple):
    bases: list[Expansion]  # those that we have kernels for
    reason: str | None  # if something else looks like a basis, why it is not one of them
    weights: set[Node]  # the sources that either kind is summed against


def findings(nodes: list[Node], sizes: dict[Any, int], trained: dict[int, str]) -> Findings:
    """Only features that go on to a sum count. A module that just returns them is left to the one with their weight.

    `trained` names the layer's trained tensors, by id.
    """
    found, inside, unknown = [], set(), []
    sums = [node for node in nodes if node.name in SUMS and not (node.name == "sum" and node.argument(2, "keepdim"))]
    first_sums: dict[Node, Node] = {}
    for total in sums:
        first_sums |= dict.fromkeys(ancestors(total.operands, first_sums.__contains__), total)
    for candidate in candidates(nodes, sizes):
        if candidate.node in inside or candidate.node not in first_sums:
            continue
        if expansion := _recognised(candidate):
            found.append(expansion)
            inside |= set(candidate.region)
        elif _looks_like_a_basis(candidate):
            unknown.append(candidate)
    known = {expansion.node for expansion in found}
    unknown = [candidate for candidate in unknown if known.isdisjoint(candidate.region)]
    either: list[Expansion | Candidate] = [*found, *unknown]
    weights = {source for basis in either for source in first_sums[basis.node].sources - basis.z.sources}
    unknown.sort(key=lambda candidate: candidate.is_trained)  # features times their weight look like trained ones
    return Findings(found, _why_not(unknown[0], trained) if unknown else None, weights)


def _why_not(candidate: Candidate, trained: dict[int, str]) -> str:
    if candidate.is_trained:
        held = {id(source.tensor) for operand in candidate.fixed for source in operand.sources}
        names = ", ".join(name for key, name in trained.items() if key in held)
        return f"its features have trained parameters: {names or 'tensors from outside it'}"
    steps = operations(candidate.region)
    return f"its basis is not written as B-splines, polynomials, sinusoids or bumps of a known form; it uses {steps}"


def operations(nodes: list[Node]) -> str:
    """The names of those that compute something from the inputs."""
    names = {node.name for node in nodes if node.varies} - LAYOUT - {"source", "item", "getitem", "with_item"}
    return ", ".join(sorted(names)) or "none"


def candidates(nodes: list[Node], sizes: dict[Any, int]) -> Iterator[Candidate]:
    """From the last node to the first."""
    dominators: dict[Node, list[Node]] = {}  # the nodes on every path from the inputs to it, latest first
    for node in nodes:
        paths = [dominators[x] for x in node.operands if x.varies] if node.name in _ELEMENTWISE | LAYOUT else []
        dominators[node] = [node, *[z for z in paths[0] if all(z in path for path in paths)]] if paths else [node]
    for node in reversed(nodes):
        if node.name in _ELEMENTWISE - {"getitem", "sum"} and node.shape and node.dtype.is_floating_point:
            for z in dominators[node][1:]:
                count = z.shape is not None and z.dtype.is_floating_point and graph.quotient(node.size, z.size)
                if isinstance(count, int) and count > 1:
                    yield Candidate(node, z, count, sizes)
                    break


def _recognised(candidate: Candidate) -> Expansion | None:
    """A large fixed size makes a probe slow. Most code takes a small one in its place, and the rest raises."""
    steps = [*candidate.region, *ancestors(candidate.fixed)]
    if any(map(graph.computes_with_a_size, steps)) or any(map(graph.is_random, steps)):  # no probe stands for those
        return None
    held = {size for operand in candidate.fixed for source in operand.sources for size in source.shape}
    large = {size for size in candidate.shape(candidate.z.shape) if size >= _LARGE} - held - {candidate.count}
    for sizes in ({**candidate.sizes, **dict.fromkeys(large, 9)}, candidate.sizes):
        candidate.sizes = sizes
        with contextlib.suppress(RuntimeError, IndexError):
            return as_splines(candidate) or as_waves_or_bumps(candidate) or as_polynomials(candidate)
    return None


def _looks_like_a_basis(candidate: Candidate) -> bool:
    """Whether z meets a curve after it is spread, or several curves of it are put together."""
    is_spread_first = any(step.name in _CURVES and step.size != candidate.z.size for step in candidate.region)
    return candidate.count > 2 and (is_spread_first or candidate.node.name in JOINS)
