"""The partition-of-unity Gaussian KAN layer (arXiv 2604.23599) on fused Triton and CPU kernels."""

from .functional import pukan
from .layer import PUKANLayer
from .network import PUKAN
from .pde import derivatives

__all__ = ["PUKAN", "PUKANLayer", "derivatives", "pukan"]
