"""For `convert`: other libraries' layers, read by their attributes. A reading is a guess, which `probe` checks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bases import BASES
from ..fitting import least_squares
from ..functional import formula
from ..grid import Grid
from .report import Unsupported


class Base(NamedTuple):
    activation: Callable[[Tensor], Tensor] | None
    weight: Tensor | None
    bias: Tensor | None = None


class Reading(ABC):
    """y = coefficients · features(norm(x)) + base(x). It holds no tensor, so it sees the layer's current ones."""

    kind: ClassVar[str]
    marks: ClassVar[tuple[str, ...]]  # the attributes by which such a layer is known
    variants: ClassVar[tuple[bool, ...]] = (True,)  # what the attributes leave open, and only a probe can tell
    flattens: ClassVar[bool] = False  # returns (rows, O) whatever the leading dimensions

    def __init__(self, layer: Any, variant: bool) -> None:
        self.layer, self.variant = layer, variant

    @property
    def returns_tuple(self) -> bool:
        return False

    @property
    @abstractmethod
    def knots(self) -> Tensor:
        """The layer's own tensor of centres or knots, along the last axis."""

    @abstractmethod
    def coefficients(self) -> Tensor:
        """(O, I, n)"""

    @abstractmethod
    def grid(self) -> Grid:
        """The features as one of our grids, if they are."""

    def features(self) -> least_squares.Features:
        return least_squares.features_of(self.grid())

    def support(self) -> tuple[Tensor, Tensor]:
        """The range beyond which the features have all but vanished."""
        grid = self.grid()
        # Half a window at float16's rounding. A guarded ratio holds up until the guard takes over.
        tail = 8 if grid.normalize else math.ceil(BASES[grid.basis].window(torch.float16, 0).per_scale / 2)
        lo, hi = grid.bounds()
        spread = (hi - lo) / (grid.num_centers - 1) * grid.scale * tail
        return lo - spread, hi + spread

    def usual_range(self) -> tuple[Tensor, Tensor]:
        """The inputs that the layer was built for."""
        knots = self._knot_rows()
        return knots[:, 0], knots[:, -1]

    def norm(self) -> nn.Module | None:
        return None

    def base(self) -> Base:
        return Base(None, None)

    def output(self, x: Tensor, contract: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The layer's function, given the contraction of features at z with coefficients."""
        y = formula(x, self.norm(), lambda z: contract(z, self.coefficients()), *self.base())
        return y.reshape(-1, y.shape[-1]) if self.flattens else y

    def _knot_rows(self) -> Tensor:
        return least_squares.on_host(self.knots).reshape(-1, self.knots.shape[-1])

    def _even_ends(self) -> tuple[Tensor, Tensor]:
        knots = self._knot_rows()
        # Knots in a float64 layer were usually made in float32.
        rounding = max(4 * torch.finfo(torch.float32).eps, torch.finfo(self.knots.dtype).eps)
        if not ((knots - evenly_spaced(knots)).abs() <= rounding * knots.abs().amax(1, keepdim=True)).all():
            raise Unsupported("its knots are uneven")
        return knots[:, 0], knots[:, -1]

    def _radial_grid(self, basis: str, width: float | Tensor, **form: Any) -> Grid:
        if isinstance(width, Tensor) and width.requires_grad:
            raise Unsupported("its width is trained")
        (lo, hi), count = self._even_ends(), self.knots.shape[-1]
        return Grid.create(1, count, basis, float(width) * (count - 1) / float(hi - lo), (float(lo), float(hi)), **form)


def evenly_spaced(knots: Tensor) -> Tensor:
    unit = torch.linspace(0, 1, knots.shape[-1], dtype=knots.dtype, device=knots.device)
    return knots[..., :1] + (knots[..., -1:] - knots[..., :1]) * unit


class PaperLayer(Reading):
    """The paper author's Gaussian and Matérn layers. The variant says whether it normalises."""

    kind, marks, variants, flattens = "PU-GKAN", ("coeffs", "centers", "eps"), (True, False), True

    @property
    def knots(self) -> Tensor:
        return self.layer.centers

    def coefficients(self) -> Tensor:
        return self.layer.coeffs.transpose(0, 1)

    def grid(self) -> Grid:
        basis = f"matern{self.layer.nu}2" if hasattr(self.layer, "nu") else "gaussian"
        return self._radial_grid(basis, self.layer.eps, normalize=self.variant, guard=1e-12)


class FastKANLayer(Reading):
    """The variant says whether its LayerNorm is used."""

    kind, marks, variants = "FastKAN", ("rbf", "spline_linear"), (True, False)

    @property
    def knots(self) -> Tensor:
        return self.layer.rbf.grid

    def coefficients(self) -> Tensor:
        return self.layer.spline_linear.weight.unflatten(1, (-1, len(self.knots)))

    def grid(self) -> Grid:
        if not hasattr(self.layer.rbf, "denominator"):
            raise Unsupported("its basis is not FastKAN's Gaussian")
        return self._radial_grid("gaussian", self.layer.rbf.denominator, normalize=False)

    def norm(self) -> nn.Module | None:
        return getattr(self.layer, "layernorm", None) if self.variant else None

    def base(self) -> Base:
        linear = getattr(self.layer, "base_linear", None)
        if linear is None or not getattr(self.layer, "use_base_update", True):
            return super().base()
        return Base(getattr(self.layer, "base_activation", F.silu), linear.weight, linear.bias)


class SplineLayer(Reading):
    """B-splines of any degree on each input's own knots, and zero beyond them."""

    @property
    def knots(self) -> Tensor:
        return self.layer.grid

    @property
    def degree(self) -> int:
        return self.knots.shape[-1] - self.coefficients().shape[2] - 1

    def grid(self) -> Grid:
        if self.degree != 3:
            raise Unsupported(f"its splines have degree {self.degree}, not 3")
        (lo, hi), steps = self._even_ends(), self.knots.shape[-1] - 1
        inset = 2 * (hi - lo) / steps  # a cubic's centre is the middle of its five knots
        return Grid.create(len(lo), steps - 3, "cubic", domain=torch.stack([lo + inset, hi - inset], 1))

    def features(self) -> least_squares.Features:
        knots, degree = self._knot_rows(), self.degree

        def splines(points: Tensor) -> Tensor:  # the Cox-de Boor recursion
            offsets = points.unsqueeze(-1) - knots
            values = ((offsets[..., :-1] >= 0) & (offsets[..., 1:] < 0)).to(points.dtype)
            for k in range(1, degree + 1):
                spans = knots[:, k:] - knots[:, :-k]
                rising = values * offsets[..., :-k] * torch.where(spans > 0, 1 / spans, 0)
                values = rising[..., :-1] + (values - rising)[..., 1:]
            return values

        return splines

    def support(self) -> tuple[Tensor, Tensor]:
        return super().usual_range()

    def usual_range(self) -> tuple[Tensor, Tensor]:
        knots = self._knot_rows()
        return knots[:, self.degree], knots[:, -1 - self.degree]


class EfficientKANLayer(SplineLayer):
    """The variant says whether `spline_scaler` is used."""

    kind, marks, variants = "efficient-kan", ("spline_weight", "base_weight", "grid"), (True, False)

    def coefficients(self) -> Tensor:
        scaler = getattr(self.layer, "spline_scaler", None) if self.variant else None
        return self.layer.spline_weight if scaler is None else self.layer.spline_weight * scaler.unsqueeze(-1)

    def base(self) -> Base:
        return Base(getattr(self.layer, "base_activation", F.silu), self.layer.base_weight)


class PykanLayer(SplineLayer):
    """The variant says whether it returns its edges' activations too. Trimmed copies may not."""

    kind, marks, variants = "pykan", ("coef", "grid", "mask", "scale_base", "scale_sp"), (True, False)

    @property
    def returns_tuple(self) -> bool:
        return self.variant

    def coefficients(self) -> Tensor:
        return (self.layer.coef * (self.layer.mask * self.layer.scale_sp).unsqueeze(-1)).transpose(0, 1)

    def base(self) -> Base:
        return Base(self.layer.base_fun, (self.layer.mask * self.layer.scale_base).T)


def reader_for(module: nn.Module) -> type[Reading] | None:
    def has(name: str) -> bool:  # its own, and not one that a wrapper such as torch.compile's passes through
        return any(name in place for place in (vars(module), module._parameters, module._buffers, module._modules)) or (
            hasattr(type(module), name)
        )

    readers: tuple[type[Reading], ...] = (PaperLayer, FastKANLayer, EfficientKANLayer, PykanLayer)
    return next((reader for reader in readers if all(map(has, reader.marks))), None)
