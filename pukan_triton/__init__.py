"""The partition-of-unity Gaussian KAN layer (arXiv 2604.23599) on fused Triton and CPU kernels."""

from .conv import PUKANConv1d, PUKANConv2d, PUKANConv3d
from .functional import pukan
from .layer import PUKANLayer
from .migration.accelerating import accelerate
from .migration.converting import convert
from .network import PUKAN
from .pde import derivatives
from .tools.diagnosis import diagnose
from .tools.formulas import NoFormulaError, formula
from .tools.picture import plot_network
from .tools.plotting import plot_edges
from .tools.pruning import prune
from .tools.scales import scale_interval
from .training.calls import fit, solve

__all__ = [
    "NoFormulaError",
    "PUKAN",
    "PUKANConv1d",
    "PUKANConv2d",
    "PUKANConv3d",
    "PUKANLayer",
    "accelerate",
    "convert",
    "derivatives",
    "diagnose",
    "fit",
    "formula",
    "plot_edges",
    "plot_network",
    "prune",
    "pukan",
    "scale_interval",
    "solve",
]
