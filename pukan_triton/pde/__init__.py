"""Derivatives of a model in its inputs."""

from .sweep import Derivatives, derivatives

__all__ = ["Derivatives", "derivatives"]
