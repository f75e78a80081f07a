"""Calls that fit a plan, and still run the layer's own code, because the kernels would be slower or wrong."""

from typing import Any

from torch import Tensor

from ... import modes
from ...bases.knotted import Polynomials, Splines
from ..report import Unsupported
from .graph import Node, call
from .probing import Expansion

_UNSEEN_SIGN = "its bumps depend on the sign of a tensor, which can be checked only on the CPU and uncompiled"

# The fewest features of a cheap basis that pay for the kernels on a CPU, as measured on public layers.
_LEAST = {
    "trained polynomials": 2**16,
    "compiled polynomials": 2**19,
    "convolution": 2**20,
    "for each convolved weight": 3,
    "for each mixed weight": 0.5,
}
_COST_OF_A_SPLINE = 16  # in cheap features


def objection_to(served: list[Expansion], convolved: int, mixed: int) -> Node | None:
    """The call that gives the reason, or None if there can be none.

    `convolved` and `mixed` count the weights that each call rearranges: of convolutions, and of trained polynomials.
    """
    splines = [found for found in served if isinstance(found.basis, Splines)]
    factors = [node for found in served if found not in splines for node in found.signed]
    if any(found.z.device.type != "cpu" for found in served):
        if factors:
            raise Unsupported(_UNSEEN_SIGN)
        return None
    fixed = max(_LEAST["convolution"] * bool(convolved), _LEAST["trained polynomials"] * bool(mixed))
    eager = compiled = fixed + _LEAST["for each convolved weight"] * convolved + _LEAST["for each mixed weight"] * mixed
    if served and all(isinstance(found.basis, Polynomials) for found in served):
        compiled = max(compiled, _LEAST["compiled polynomials"])
    if not (splines or factors or eager or compiled):
        return None
    work = sum(found.node.size * (_COST_OF_A_SPLINE if found in splines else 1) for found in served)
    steps = [node for found in splines for node in found.signed]
    return call(_objection, Node("source", "is_compiled"), work, (eager, compiled), factors, steps)


def _objection(is_compiled: bool, work: int, least: Any, factors: list[Tensor], steps: list[Tensor]) -> str | None:
    """An empty reason is not worth a warning. `factors` scale bumps' distances, and `steps` lie between knots."""
    if work < least[is_compiled]:
        return ""
    for factor in factors:
        if is_compiled or not modes.is_on_host(factor):
            return _UNSEEN_SIGN
        if factor.min().item() < 0:
            return "a width of its bumps has changed sign"
    if not is_compiled and any(modes.is_on_host(step) and step.min().item() < 0 for step in steps):
        return "its knots are out of order"
    return None
