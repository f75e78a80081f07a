"""Recognising polynomials of any family, by their values at a few points."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...bases.knotted import MAX_TERMS, polynomials
from . import graph, runtime
from .graph import (
    ARITHMETIC,
    JOINS,
    LAYOUT,
    Node,
    call,
)
from .probing import Candidate, Expansion, more_points, origin

_MOST_CANCELLATION = 4


def as_polynomials(candidate: Candidate) -> Expansion | None:
    """Any polynomials are a matrix times powers or Chebyshev's, and their values at a few points give the matrix."""
    if not candidate.names <= ARITHMETIC | LAYOUT | JOINS | {"getitem"} or not candidate.names & (JOINS | {"pow"}):
        return None
    held, degree = [operand for operand in candidate.fixed if operand.sources], _degree(candidate) or 0
    if degree < 2 or (held and degree >= MAX_TERMS):
        return None
    if held and not (candidate.names & JOINS and all(x.dtype.is_floating_point for y in held for x in y.sources)):
        return None
    orders, frame = torch.arange(min(degree + 1, MAX_TERMS), dtype=torch.float64), candidate.z.shape
    angles = (orders + 0.5) * math.pi / len(orders)
    powers, chebyshev = angles.cos().unsqueeze(1) ** orders, torch.outer(angles, orders).cos()
    interval = (0.5, 2.0) if _suits_the_unit_interval(candidate) else (0.0, 1.0)
    # One matrix must serve every input, whatever training does to the tensors of the recurrence.
    given = {x: candidate.uniform(x.shape) for operand in held for x in operand.sources}
    for axis in reversed(range(len(frame) + 1)):
        in_powers = _suits_powers(powers, candidate.value(_sampled(candidate, angles.cos(), axis))[: len(orders)])
        middle, rate = (0.0, 1.0) if in_powers else interval
        values = _sampled(candidate, middle + angles.cos() / rate, axis)
        inverse = (powers if in_powers else chebyshev).inverse()
        from_values = candidate.constant(F.pad(inverse, (0, values.shape[0] - len(orders))), exact=True)
        mix = call(runtime.coefficients, from_values, values, candidate.dtype, shape=(len(orders), candidate.count))
        # The kernels apply a matrix that cannot change. One that can is applied to the weight, so that it is trained.
        in_kernel = torch.eye(len(orders)) if held else _trimmed(candidate.value(mix), from_values.tensor)
        row = torch.cat([torch.tensor([middle, rate]), in_kernel.T.flatten()])
        knots = candidate.constant(row.view(-1, *[1] * (len(frame) - axis)))
        basis = polynomials(len(in_kernel), in_powers)
        found = Expansion(
            candidate.node, candidate.z, frame, axis, candidate.count, basis, [knots], mix if held else None
        )
        z = middle + (2 * candidate.uniform(frame) - 1) / rate
        if all(candidate.agrees(found, points, given) for points in (z, 1.2 * z, *more_points(candidate, z))):
            return found
    return None


def _degree(candidate: Candidate) -> int | None:
    """An upper bound on the degree in z, or None if the operations do not make a polynomial."""
    degrees = {candidate.z: 1}
    for step in candidate.region:
        of_operands = [degrees.get(operand, 0) for operand in step.operands]
        if step.name == "pow":
            exponent = step.args[1]
            if isinstance(exponent, Node) and exponent.sources:
                return None
            powers = candidate.value(exponent) if isinstance(exponent, Node) else torch.tensor(exponent)
            degrees[step] = of_operands[0] * int(powers.max())
        elif step.name == "div" and (step.kwargs or degrees.get(step.args[1])):
            return None
        else:
            degrees[step] = sum(of_operands) if step.name == "mul" else max(of_operands) * (1 + (step.name == "square"))
    return degrees[candidate.node]


def _suits_powers(powers: Tensor, values: Tensor) -> bool:
    """Whether their terms hardly cancel on (-1, 1). Then powers are best, since they keep a tiny input's digits."""
    terms = torch.linalg.solve(powers, values).abs().sum(0)
    return bool((terms <= _MOST_CANCELLATION * values.abs().amax(0)).all())


def _suits_the_unit_interval(candidate: Candidate) -> bool:
    """Rounding errors follow the polynomials' size on the interval. Bernstein's are large below their own."""
    z = torch.ones(candidate.shape(candidate.z.shape), dtype=torch.float64)
    below, *within = (candidate.value(candidate.node, {candidate.z: z * end}).abs().max() for end in (-1, 0, 0.5, 1))
    return origin(candidate.z, LAYOUT).name == "sigmoid" or bool(below > 8 * max(within))


def _sampled(candidate: Candidate, points: Tensor, axis: int) -> Node:
    """The layer's own operations on tensors that hold the points, so that gradients pass through them.

    Each row has the features at one point, and the points repeat to fill the tensors.
    """
    shape, count = candidate.shape(candidate.z.shape), candidate.count
    room, before, pieces = math.prod(shape), math.prod(shape[:axis]), []
    for some in points.split(room):
        z = candidate.constant(some.repeat(-(-room // len(some)))[:room].view(shape), exact=True)
        features = graph.rebuilt(candidate.node, {candidate.z: z}, candidate.sizes)
        if before < room:
            features = call("transpose", graph.reshaped(features, (before, count, -1)), 1, 2)
        pieces.append(graph.reshaped(features, (room, count)))
    return call(torch.cat, pieces, shape=(len(pieces) * room, count)) if len(pieces) > 1 else pieces[0]


def _trimmed(mix: Tensor, from_values: Tensor) -> Tensor:
    """Without the rounding noise, and without the degrees that turn out to be absent."""
    noise = 1e-14 * from_values.abs().sum(1).max().clamp(min=10)
    mix = mix.where(mix.abs() > noise * mix.abs().amax(0), 0)
    return mix[: max([1, *mix.any(1).nonzero().flatten().tolist()]) + 1]
