"""How a jet passes through each kind of op. Importing a module fills the table."""

from . import arithmetic, curves, layers, layout, products, reductions
from .table import CONSTANTS, RULES, VIEWS, name_of

__all__ = [
    "CONSTANTS",
    "RULES",
    "VIEWS",
    "arithmetic",
    "curves",
    "layers",
    "layout",
    "name_of",
    "products",
    "reductions",
]
