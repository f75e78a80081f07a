"""Derivatives of a model in its inputs."""

from .sweep import Derivatives, LaplacianAlone, WithHessian, derivatives

__all__ = ["Derivatives", "LaplacianAlone", "WithHessian", "derivatives"]
