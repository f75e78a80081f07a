"""The back ends' primitives as differentiable, checked operations on tensors."""

from .dispatch import apply, apply_terms, backend_for, check_input, features

__all__ = ["apply", "apply_terms", "backend_for", "check_input", "features"]
