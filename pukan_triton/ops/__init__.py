"""The back ends' primitives as differentiable, checked operations on tensors."""

from .autograd import forward, gradients, needs_now
from .branch import apply_with_branch
from .convolution import convolve
from .dispatch import (
    StandIn,
    apply,
    apply_in_turn,
    apply_terms,
    as_data,
    backend_for,
    check_input,
    checked_call,
    features,
    weight_like,
)
from .stack import apply_stack, layer_by_layer

__all__ = [
    "StandIn",
    "apply",
    "apply_in_turn",
    "apply_stack",
    "apply_terms",
    "apply_with_branch",
    "as_data",
    "backend_for",
    "check_input",
    "checked_call",
    "convolve",
    "features",
    "forward",
    "gradients",
    "layer_by_layer",
    "needs_now",
    "weight_like",
]
