"""The back ends' primitives as differentiable, checked operations on tensors."""

from .dispatch import StandIn, apply, apply_terms, as_data, backend_for, check_input, features

__all__ = ["StandIn", "apply", "apply_terms", "as_data", "backend_for", "check_input", "features"]
