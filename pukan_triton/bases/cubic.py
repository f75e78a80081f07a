"""The uniform cubic B-spline, on which other libraries' spline layers run."""

import torch
from torch import Tensor

from .basis import Basis, Place, Window


class Cubic(Basis):
    family, highest_scale, has_scale = "cubic", 1.0, False

    def checked(self, scale: float | None, normalize: bool) -> tuple[float, bool]:
        if scale not in (None, 1):
            raise ValueError(f"scale is always 1 for the {self.name} basis; got {scale!r}")
        return 1.0, False  # B-splines sum to one by themselves

    def window(self, dtype: torch.dtype, order: int) -> Window:
        return Window(0.0, 4.0)

    def exponent(self, place: Place, g: Tensor) -> Tensor:
        return torch.zeros_like(place.t)

    def derivatives(self, place: Place, g: Tensor, decay: Tensor, order: int) -> list[Tensor]:
        side, cells_away = place.side(g), (place.cell + 0.5 - g).abs()
        distance = side * (place.t - g)

        def truncated_power(radius: int, power: int) -> Tensor:
            inside = cells_away < radius
            return ((radius - distance) * inside) ** power if power > 0 else inside.to(distance.dtype)

        splines = [truncated_power(2, 3 - n) - 4 * truncated_power(1, 3 - n) for n in range(order + 1)]
        factors = [1 / 6, 1 / 2, 1.0, 1.0] + [0.0] * order  # those of u³/6 and its derivatives
        return [factors[n] * ((-side) ** n * spline if n else spline) for n, spline in enumerate(splines)]


CUBIC = Cubic("cubic", slot=4, lowest_scale=1.0, highest_order=2)
