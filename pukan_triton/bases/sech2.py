"""k(s) = 1 - tanh²(s) = 4q / (1 + q)² with q = exp(-2s), FasterKAN's bump."""

import math

import torch
from torch import Tensor

from .basis import Basis, Place, Window, binomial


class Sech2(Basis):
    family = "sech2"

    def window(self, dtype: torch.dtype, order: int) -> Window:
        return Window(math.log(4 * 2**order / torch.finfo(dtype).eps), 1.0)  # each derivative doubles the tail

    def exponent(self, place: Place, g: Tensor) -> Tensor:
        return -2 / place.scale * place.further_than_anchor(g)

    def derivatives(self, place: Place, g: Tensor, decay: Tensor, order: int) -> list[Tensor]:
        q = torch.exp(-2 / place.scale * place.side(g) * (place.t - g))
        phi, tanh = [4 * decay / (1 + q) ** 2], [place.side(g) * (1 - q) / (1 + q)]

        def of_product(a: list[Tensor], b: list[Tensor], n: int) -> Tensor:  # Leibniz's rule
            return torch.stack([binomial(n, m) * a[m] * b[n - m] for m in range(n + 1)]).sum(0)

        for n in range(order):  # k' = -2 tanh k, and tanh' = 1 - tanh²
            phi.append(-2 / place.scale * of_product(tanh, phi, n))
            tanh.append((int(n == 0) - of_product(tanh, tanh, n)) / place.scale)
        return phi


SECH2 = Sech2("sech2", slot=5, lowest_scale=0.9216)
