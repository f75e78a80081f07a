"""k(s) = exp(-s²), the paper's basis."""

import math

import torch
from torch import Tensor

from .basis import Basis, Place, Window


class Gaussian(Basis):
    family, highest_scale = "gaussian", 2.0

    def window(self, dtype: torch.dtype, order: int) -> Window:
        digits = -math.log(torch.finfo(dtype).eps)
        # Each derivative multiplies the tail by about s. The nearest centre can be half a spacing away, hence `extra`.
        return Window(2 * math.sqrt(digits + order * math.log(digits) / 2), 0.25)

    def exponent(self, place: Place, g: Tensor) -> Tensor:
        steps = g - place.anchor
        return steps / place.scale**2 * (2 * (place.t - place.anchor) - steps)

    def derivatives(self, place: Place, g: Tensor, decay: Tensor, order: int) -> list[Tensor]:
        """Hermite's recurrence. A ratio's exponent is linear in t, so there it has no second term."""
        phi, rate = [decay], 2 / place.scale**2
        for n in range(order):
            slope = rate * (g - place.anchor) * phi[n]
            phi.append(slope - rate * n * (1 - 1 * place.is_ratio) * phi[n - 1] if n else slope)
        return phi


GAUSSIAN = Gaussian("gaussian", slot=0, lowest_scale=1.0)
