"""Calls that fit a plan, and still run the layer's own code, because the kernels would be slower or wrong."""

from dataclasses import dataclass

from torch import Tensor

from ... import modes
from ...bases.knotted import Polynomials, Splines
from ..report import Unsupported
from .graph import Node, Size, call
from .probing import Expansion

_UNSEEN_SIGN = "its bumps depend on the sign of a tensor, which can be checked only on the CPU and uncompiled"

# The fewest features of a cheap basis that pay for the kernels on a CPU, as measured on public layers.
_LEAST = {
    "trained polynomials": 2**16,
    "compiled polynomials": 2**19,
    "convolution": 2**20,
    "for each convolved weight": 3,
    "for each convolved output": 1,
    "for each mixed weight": 0.5,
}
_COST_OF_A_SPLINE = 16  # in cheap features


@dataclass
class Rearranged:
    """How many numbers a call moves or mixes for the kernels, which the layer's own code would not."""

    convolved_weights: int = 0
    convolved_outputs: Size = 0  # once for each term of the sum
    mixed_weights: int = 0  # of trained polynomials


def objection_to(served: list[Expansion], rearranged: Rearranged) -> Node | None:
    """The call that gives the reason, or None if there can be none."""
    splines = [found for found in served if isinstance(found.basis, Splines)]
    factors = [node for found in served if found not in splines for node in found.signed]
    if any(found.z.device.type != "cpu" for found in served):
        if factors:
            raise Unsupported(_UNSEEN_SIGN)
        return None
    eager = (
        _LEAST["convolution"] * bool(rearranged.convolved_weights)
        + _LEAST["for each convolved weight"] * rearranged.convolved_weights
        + _LEAST["for each convolved output"] * rearranged.convolved_outputs
        + _LEAST["trained polynomials"] * bool(rearranged.mixed_weights)
        + int(_LEAST["for each mixed weight"] * rearranged.mixed_weights)
    )
    are_polynomials = bool(served) and all(isinstance(found.basis, Polynomials) for found in served)
    compiled = eager + _LEAST["compiled polynomials"] * are_polynomials
    if not (splines or factors or eager or compiled):
        return None
    work = sum(found.node.size * (_COST_OF_A_SPLINE if found in splines else 1) for found in served)
    steps = [node for found in splines for node in found.signed]
    return call(_objection, Node("source", "is_compiled"), work, eager, compiled, factors, steps)


def _objection(
    is_compiled: bool, work: int, least: int, least_compiled: int, factors: list[Tensor], steps: list[Tensor]
) -> str | None:
    """An empty reason is not worth a warning. `factors` scale bumps' distances, and `steps` lie between knots."""
    if work < (least_compiled if is_compiled else least):
        return ""
    for factor in factors:
        if is_compiled or not modes.is_on_host(factor):
            return _UNSEEN_SIGN
        if factor.min().item() < 0:
            return "a width of its bumps has changed sign"
    if not is_compiled and any(modes.is_on_host(step) and step.min().item() < 0 for step in steps):
        return "its knots are out of order"
    return None
