"""For `convert`: a foreign layer as coefficients · features(norm(x)) + base(x)."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..back_ends import reference
from ..bases import Knotted
from ..bases.knotted import Bumps, Splines
from ..grid import Grid, GridTable

_TAIL_OF_A_RATIO = 8  # in widths: normalised bumps hold up until the guard takes over


@dataclass
class Reading:
    """Its tensors are copies, which need a gradient if the layer's own did."""

    layer: nn.Module
    coefficients: Tensor  # (O, I, n)
    basis: Knotted
    knots: Tensor  # a row for each input, in float64 on the CPU
    norm: Any
    activation: Any
    base_weight: Tensor | None
    bias: Tensor | None
    returns_tuple: bool  # as pykan's does, with three tensors of its edges
    takes_options: bool
    flattens: bool = False  # returns (rows, O) whatever the leading dimensions

    def features(self, points: Tensor) -> Tensor:
        return reference.features(points, GridTable(self.knots, self.basis, self.coefficients.shape[2]))[0]

    def usual_range(self) -> tuple[Tensor, Tensor]:
        """The inputs that the layer was built for."""
        if isinstance(self.basis, Splines):
            return self.knots[:, self.basis.degree], self.knots[:, -1 - self.basis.degree]
        return self.knots.chunk(2, 1)[0].aminmax(dim=1)

    def support(self) -> tuple[Tensor, Tensor]:
        """The range beyond which the features have all but vanished."""
        if not isinstance(self.basis, Bumps):
            return self.knots[:, 0], self.knots[:, -1]
        tail = math.ceil(self.basis.profile.window(torch.float16, 0).per_scale / 2)
        centres, rates = self.knots.chunk(2, 1)
        reach = (_TAIL_OF_A_RATIO if self.basis.normalize else tail) / rates.abs()
        return (centres - reach).amin(1), (centres + reach).amax(1)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """One of ours with the same bumps, if they are evenly spaced and the same for all inputs."""
        if not isinstance(self.basis, Bumps):
            return None
        centres, rates = self.knots.chunk(2, 1)
        lo, hi, rate, count = float(centres.min()), float(centres.max()), float(rates.abs().max()), centres.shape[1]
        steps = centres.diff() * (count - 1) / (hi - lo)
        if not torch.cat([steps, rates.abs() / rate], 1).sub(1).abs().max() < 1e-4:
            return None
        return Grid.create(1, count, self.basis.profile.name, (count - 1) / (hi - lo) / rate, (lo, hi))


# Pickles of accelerated models from before format 2 name these.
PaperLayer = FastKANLayer = EfficientKANLayer = PykanLayer = Reading
