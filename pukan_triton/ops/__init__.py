"""The back ends' primitives as differentiable, checked operations on tensors."""

from .autograd import forward, gradients
from .dispatch import StandIn, apply, apply_terms, as_data, backend_for, check_input, checked_call, features

__all__ = [
    "StandIn",
    "apply",
    "apply_terms",
    "as_data",
    "backend_for",
    "check_input",
    "checked_call",
    "features",
    "forward",
    "gradients",
]
