"""The partition-of-unity Gaussian KAN layer (arXiv 2604.23599) on fused Triton and CPU kernels."""

from .functional import pukan
from .layer import PUKANLayer
from .migration.accelerating import accelerate
from .migration.converting import convert
from .network import PUKAN
from .pde import derivatives
from .tools.diagnosis import diagnose
from .tools.plotting import plot_edges
from .tools.scales import scale_interval

__all__ = [
    "PUKAN",
    "PUKANLayer",
    "accelerate",
    "convert",
    "derivatives",
    "diagnose",
    "plot_edges",
    "pukan",
    "scale_interval",
]
