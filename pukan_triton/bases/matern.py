"""k(s) = (1 + p1 r + p2 r²) exp(-r) with r = rate * s. The constants are (rate, p1, p2)."""

import math

import torch
from torch import Tensor

from .basis import Basis, Place, Window


class Matern(Basis):
    family = "matern"

    def window(self, dtype: torch.dtype, order: int) -> Window:
        rate, p1, p2 = self.constants
        r = digits = -math.log(torch.finfo(dtype).eps)
        for _ in range(3):  # a fixed-point iteration for k = eps
            r = digits + math.log(1 + p1 * r + p2 * r * r)
        return Window(2 * r / rate, 1.0)

    def exponent(self, place: Place, g: Tensor) -> Tensor:
        return -self.constants[0] / place.scale * place.further_than_anchor(g)

    def derivatives(self, place: Place, g: Tensor, decay: Tensor, order: int) -> list[Tensor]:
        dr_dt = self.constants[0] / place.scale * place.side(g)
        r, (q0, q1, q2), phi = dr_dt * (place.t - g), (1.0, *self.constants[1:]), []
        for n in range(order + 1):
            phi.append((q0 + r * (q1 + r * q2)) * (decay * dr_dt**n if n else decay))
            q0, q1, q2 = q1 - q0, 2 * q2 - q1, -q2  # the derivative of Q(r) exp(-r) is (Q' - Q) exp(-r)
        return phi


MATERN12 = Matern("matern12", slot=1, lowest_scale=1.4142, constants=(math.sqrt(2), 0.0, 0.0), highest_order=1)
MATERN32 = Matern("matern32", slot=2, lowest_scale=1.1413, constants=(math.sqrt(6), 1.0, 0.0), highest_order=2)
MATERN52 = Matern("matern52", slot=3, lowest_scale=1.0887, constants=(math.sqrt(10), 1.0, 1 / 3), highest_order=3)
