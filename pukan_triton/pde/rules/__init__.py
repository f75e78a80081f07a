"""How a jet passes through each kind of op. Importing a module fills the table."""

from . import arithmetic, curves, layers, layout, products, reductions  # noqa: F401
from .table import CONSTANTS, RULES, VIEWS

__all__ = ["CONSTANTS", "RULES", "VIEWS"]
