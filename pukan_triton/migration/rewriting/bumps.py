"""Recognising bumps and sinusoids: a line in z, whose slope and centre the layer holds, and then a fixed curve."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from ...back_ends import reference
from ...bases import BASES, Basis, Knotted
from ...bases.gaussian import GAUSSIAN
from ...bases.knotted import SOFTMAX, WAVES, bumps
from ...grid.table import GridTable
from . import graph
from .graph import (
    ARITHMETIC,
    LAYOUT,
    SMOOTH,
    Node,
    ancestors,
)
from .probing import Candidate, Expansion, feature_axis

_KEEPS_ORDER = LAYOUT - {"permute"}
_PROFILES = [basis for basis in BASES.values() if basis.has_scale]


@dataclass
class _Line:
    """slope * (z - centre) + offset. Each is a number or a node."""

    slope: Any = 1.0
    centre: Any = 0.0
    offset: Any = 0.0
    is_scaled: bool = False
    is_folded: bool = False  # by `abs`
    is_squared: bool = False  # from then on, `slope` is that of the line under the square

    def follow(self, step: Node, others: list[Any], is_first: bool) -> bool:
        """Apply an operation whose other operands are fixed. False if the result is neither a line nor its square."""
        name, others = ("mul", [-1.0]) if step.name == "neg" else (step.name, others)
        other: Any = others[0] if others else None
        if name in _KEEPS_ORDER:
            return True
        if step.kwargs:
            return False
        if name == "abs":  # bumps are even anyway
            self.is_folded = True
        elif name == "square" or (name, other, is_first) in (("pow", 2, True), ("mul", None, True)):
            was_squared, self.is_squared = self.is_squared, True
            return not was_squared
        elif name == "mul" or (name == "div" and is_first):
            factor = other if name == "mul" else other**-1.0
            if self.is_squared:
                factor = (factor if isinstance(factor, Node) else abs(factor)) ** 0.5
            self.slope, self.offset, self.is_scaled = self.slope * factor, self.offset and self.offset * factor, True
        elif name in ("add", "sub") and not (self.is_squared or self.is_folded):
            sign = -1.0 if name == "sub" and is_first else 1.0
            if name == "sub" and not is_first:
                self.slope, self.offset = -1.0 * self.slope, -1.0 * self.offset
            if self.is_scaled:
                self.offset = self.offset + sign * other
            else:  # the slope is ±1. The kernels subtract the centre first too, so they lose no more digits
                self.centre = self.centre + (-sign * self.slope) * other
        else:
            return False
        return True


def as_waves_or_bumps(candidate: Candidate) -> Expansion | None:
    if not candidate.names <= ARITHMETIC | SMOOTH | _KEEPS_ORDER | {"sum", "softmax"} or candidate.is_trained:
        return None
    spread = candidate.region[0]
    if spread.size != candidate.node.size or not (place := feature_axis(candidate, spread)):
        return None
    line, last, never_negative = _Line(), candidate.z, []
    for step in candidate.region:
        others = [x for x in step.args if x is not last]
        is_only_user = [user for user in candidate.region if last in user.operands] == [step]
        if not is_only_user or any(x.varies or step.shape != spread.shape for x in graph.nodes_in(others)):
            break
        if (line.is_squared or line.is_folded) and (factors := graph.nodes_in(others)):
            others = [-1.0 * x if candidate.value(x).max() < 0 else x for x in factors]
            never_negative += [x for x, given in zip(others, factors, strict=True) if not _keeps_its_sign(given)]
        if not line.follow(step, [candidate.widened(x) for x in others], step.args[0] is last):
            break
        last = step
    rest = ancestors([candidate.node], lambda other: other is last or not other.varies)
    if not rest or any(x.sources for step in rest for x in step.operands if not x.varies):
        return None

    def expansion(basis: Knotted, *knots: Any) -> Expansion:
        parts = [x if isinstance(x, Node) else candidate.constant(x) for x in knots]
        return Expansion(candidate.node, candidate.z, *place, candidate.count, basis, parts, signed=never_negative)

    if len(rest) == 1 and rest[0].name in ("sin", "cos") and not line.is_squared and "abs" not in candidate.names:
        phase = line.offset + (line.centre and -1.0 * line.slope * line.centre) + math.pi / 2 * (rest[0].name == "cos")
        found = expansion(WAVES, line.slope * (1 / math.tau), phase * (1 / math.tau))
        return found if candidate.agrees(found, 6 * candidate.uniform(found.frame) - 3) else None
    if not line.offset:
        return _bumps(candidate, expansion, line.centre, line.slope, rest)
    slope = line.slope + torch.finfo(candidate.dtype).tiny ** 0.5  # an infinite width has a centre too, far away
    return _bumps(candidate, expansion, line.centre + -1.0 * line.offset * slope**-1.0, slope, rest)


def _keeps_its_sign(node: Node) -> bool:
    """Whatever values the layer's tensors take."""
    if node.name in LAYOUT | {"mul", "div", "neg", "reciprocal"}:
        return all(map(_keeps_its_sign, node.operands))
    is_squared = node.name == "pow" and node.args[1] == 2
    return not node.sources or is_squared or node.name in ("square", "abs", "exp", "softplus", "sigmoid")


def _bumps(candidate: Candidate, expansion: Any, centre: Any, slope: Any, rest: list[Node]) -> Expansion | None:
    """What follows the line is some profile, stretched by a constant. The stretch is found by measuring its width."""
    guard, bump = None, candidate.node
    if is_softmax := bump.name == "softmax":
        bump = graph.call("exp", bump.operands[0])
    elif totals := [step for step in rest if step.name == "sum"]:
        if bump.name != "div" or len(totals) > 1:
            return None
        numbers = [
            x for step in ancestors([bump.args[1]], lambda x: x is totals[0]) for x in step.args if isinstance(x, float)
        ]
        guard, bump = sum(numbers, 0.0), bump.args[0]
    found = expansion(bumps(_PROFILES[0], None), centre, slope)
    first_centre, first_slope = candidate.knots(found).flatten()[[0, candidate.count]].tolist()

    def own(u: float) -> float:
        z = torch.full(candidate.shape(candidate.z.shape), first_centre + u / first_slope, dtype=torch.float64)
        return float(candidate.value(bump, {candidate.z: z}).flatten()[0])

    if first_slope == 0 or not abs(own(0.0) - 1) < 1e-6:
        return None
    width = _half_width(own)
    for profile in [GAUSSIAN] if is_softmax else _PROFILES:
        stretch = _profile_width(profile) / width
        stretch = round(stretch) if abs(stretch - round(stretch)) < 1e-12 else stretch
        found = expansion(SOFTMAX if is_softmax else bumps(profile, guard), centre, slope * stretch)
        centres, rates = candidate.knots(found).split(candidate.count, -1)
        points = [
            centres[..., g] + reach * (2 * candidate.uniform(found.frame) - 1) / rates[..., g]
            for g, reach in ((0, 8), (-1, 20), (candidate.count // 2, 2), (0, 1))
        ]
        if all(candidate.agrees(found, z) for z in points):
            return found
    return None


def _half_width(curve: Any) -> float:
    """Where a falling curve is 1/2, by bisection."""
    low, high = 1e-6, 1e6
    for _ in range(56):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if curve(middle) > 0.5 else (low, middle)
    return low


@functools.cache
def _profile_width(profile: Basis) -> float:
    table = GridTable(torch.tensor([[0.0, 1.0]], dtype=torch.float64), bumps(profile, None), 1)
    return _half_width(lambda u: float(reference.features(table.values[:, 1] * u, table)[0]))
