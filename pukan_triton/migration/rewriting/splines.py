"""Recognising B-splines, by comparisons with knots and a recursion over them."""

import math

from ...bases.knotted import MAX_SPLINE_DEGREE, splines
from . import graph
from .graph import (
    ARITHMETIC,
    COMPARISONS,
    COPIES,
    LAYOUT,
    Node,
    ancestors,
)
from .probing import Candidate, Expansion, feature_axis, more_points, origin


def as_splines(candidate: Candidate) -> Expansion | None:
    tests = [step for step in candidate.region if step.name in COMPARISONS]
    allowed = ARITHMETIC | COMPARISONS | LAYOUT | {"getitem", "and", "logical_and", "where", "nan_to_num"}
    if not tests or not candidate.names <= allowed or candidate.is_trained:
        return None
    bounds = [[operand for operand in test.operands if not operand.varies] for test in tests]
    if any(len(bound) != 1 for bound in bounds) or not (place := feature_axis(candidate, tests[0])):
        return None
    if (sliced := origin(bounds[0][0], COPIES | {"reshape"})).name != "getitem":
        return None
    knots, (frame, axis) = origin(sliced.args[0], COPIES | {"expand"}), place
    held, degree = origin(knots, COPIES | {"reshape", "expand", "detach"}), tests[0].shape[axis] - candidate.count
    # Every tensor in the recursion must come from the knots, and every threshold must be one of them.
    if any(step.name == "source" for step in ancestors(candidate.fixed, lambda step: step is held)):
        return None
    if any(
        origin(bound, LAYOUT | {"getitem", "detach"}) is not origin(held, LAYOUT | {"getitem", "detach"})
        for (bound,) in bounds
    ):
        return None
    length = candidate.count + degree + 1
    aligned = [
        length if index == axis else size
        for index, size in enumerate((1,) * (len(frame) + 1 - len(bounds[0][0].shape)) + bounds[0][0].shape)
    ]
    if knots is sliced.args[0]:
        if graph.product(aligned) != knots.size:
            return None
        knots = graph.reshaped(knots, aligned)
    if not 1 <= degree <= MAX_SPLINE_DEGREE or length not in held.shape:
        return None
    for forgiving in (False, True):
        found = Expansion(
            candidate.node,
            candidate.z,
            frame,
            axis,
            candidate.count,
            splines(degree, forgiving),
            [candidate.widened(knots)],
            signed=[graph.call("diff", knots, dim=axis - len(frame) - 1)],
        )
        if all(_agrees_on_knots(candidate, found, held, *case) for case in ((1.0, False), (1.0, True), (1e-5, False))):
            return found
    return None


def _agrees_on_knots(candidate: Candidate, found: Expansion, held: Node, spacing: float, repeated: bool) -> bool:
    """On random knots, since the layer may move them. An epsilon in a denominator shows on close ones."""
    along = len(held.shape) - 1 - held.shape[::-1].index(found.basis.row_length(found.count))
    gaps = spacing * (0.2 + candidate.uniform(held.shape))
    gaps.select(along, gaps.shape[along] // 2).mul_(not repeated)
    given = {held: gaps.cumsum(along) - spacing}
    knots = candidate.knots(found, given)
    z = knots[..., 0] + (1.4 * candidate.uniform(found.frame) - 0.2) * (knots[..., -1] - knots[..., 0])
    odd = z.flatten().clone()
    odd[1::2], odd[0] = knots[..., knots.shape[-1] // 2].flatten()[1::2], math.nan
    return all(
        candidate.agrees(found, points.view(z.shape), given, 1 / spacing, is_singular=repeated)
        for points in (odd, z, *more_points(candidate, z))
    )
