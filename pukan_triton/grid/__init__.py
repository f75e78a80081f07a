"""Everything but the weights that defines a layer's function: as Python values, and as the tensor that kernels read."""

from .settings import Domain, Grid  # pickles name `pukan_triton.grid.Grid`
from .table import GridTable

__all__ = ["Domain", "Grid", "GridTable"]
