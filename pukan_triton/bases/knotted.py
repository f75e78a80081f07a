"""Other libraries' bases, which `accelerate` runs. No grid places their features: a tensor does, with one row of
`knots` for each input. Kernels read it at every call, so a layer may change it at any time."""

import functools
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .basis import Basis, Place, Window

KNOTTED: dict[str, "Knotted"] = {}  # by name, which is how a basis travels through a compiled graph
BUMP_REACH = 1e3  # in widths. A bump has vanished here, so distances are clamped to it
MAX_SPLINE_DEGREE, MAX_TERMS = 5, 33


class Knotted(ABC):
    family: str  # names its Triton function and its C++ code
    constants: tuple[float, ...] = ()
    degree = 0  # of a spline
    normalize, guard = False, 0.0
    forgiving = False  # gives 0 where its formula is singular, as the code that it stands in for does

    def __init__(self, name: str) -> None:
        self.name = name
        KNOTTED[name] = self

    def window(self, dtype: torch.dtype, order: int) -> Window:
        return Window(0.0, self.degree + 1.0 if self.degree else 2.0**31)

    def row_length(self, count: int) -> int:
        """Of the knots, for `count` features."""
        return 2 * count

    @abstractmethod
    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        """phi and its derivatives in x, each (*, I, count), for x (*, I, 1)."""


class Splines(Knotted):
    """B-splines on count + degree + 1 ascending knots, and zero beyond them. Knots out of order give NaN.

    Forgiving ones are pykan's: they are 0 at NaN, and a step of the recursion that would divide by 0 gives 0 whole.
    """

    family = "spline"

    def __init__(self, degree: int, forgiving: bool) -> None:
        super().__init__(f"{'forgiving ' * forgiving}B-splines of degree {degree}")
        self.degree, self.forgiving = degree, forgiving

    def row_length(self, count: int) -> int:
        return count + self.degree + 1

    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        """The Cox-de Boor recursion, with the product rule."""
        inside = (x >= knots[:, :-1]) & (x < knots[:, 1:])
        x = x.where(x.isfinite(), 0.0) if self.forgiving else x
        is_unsorted = (knots[:, :-1] > knots[:, 1:]).any(1, keepdim=True)
        phi = [inside.to(x.dtype).masked_fill(is_unsorted, math.nan), *[x.new_zeros(())] * order]
        for step in range(1, self.degree + 1):
            spans = knots[:, step:] - knots[:, :-step]
            shares = [values * spans.reciprocal().where(spans > 0, 0.0) for values in phi]
            rising, falling = x - knots[:, : -step - 1], knots[:, step + 1 :] - x
            phi = [rising * share[..., :-1] + falling * share[..., 1:] for share in shares]
            phi[1:] = [phi[n] - n * shares[n - 1].diff() for n in range(1, order + 1)]
            if self.forgiving:
                phi = [values * ((spans[:, :-1] != 0) & (spans[:, 1:] != 0)) for values in phi]
        return phi


class Bumps(Knotted):
    """profile(rate * (x - centre)). A row of knots holds the centres and then the rates.

    On its centre a profile with a kink has no slope, as under autograd's rule for `abs`.
    """

    def __init__(self, profile: Basis, guard: float | None) -> None:
        """With a guard, the bumps are divided by their sum plus the guard."""
        super().__init__(f"{profile.name} bumps" + ("" if guard is None else f", normalised with guard {guard}"))
        self.profile, self.family, self.constants = profile, profile.family, profile.constants
        self.normalize, self.guard, self.forgiving = guard is not None, guard or 0.0, profile.highest_order < math.inf

    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        centres, rates = knots[:, :count], knots[:, count:]
        u = (x - centres) * rates
        u = torch.where(u.abs() > BUMP_REACH, BUMP_REACH, u)  # `clamp` hides NaN's gradient
        side = u.detach().sign() if self.forgiving else (u >= 0).to(u.dtype) * 2 - 1
        place, centre = Place(u, u, (side - 1) / 2, 1.0, False), u.new_zeros(())
        phi = self.profile.derivatives(place, centre, self.profile.exponent(place, centre).exp(), order)
        return [phi[n] * rates**n if n else phi[0] for n in range(order + 1)]


class Softmax(Knotted):
    """Normalised Gaussian bumps with no guard, on the knots of `Bumps`, however far away x is.

    Each bump is divided by the nearest one, so the total never underflows. That leaves a quadratic in the exponent.
    """

    family, normalize = "softmax", True

    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        u = (x - knots[:, :count]) * knots[:, count:]
        rates, nearest = knots[:, count:].expand_as(u), u.abs().argmin(-1, keepdim=True)
        exponent, slope, curvature = (y.gather(-1, nearest) - y for y in (u * u, 2 * u * rates, 2 * rates * rates))
        phi = [exponent.exp()]
        for n in range(order):
            phi.append(slope * phi[n] + n * curvature * phi[n - 1] if n else slope * phi[n])
        return phi


class Waves(Knotted):
    """sin(2π (frequency * x + phase)). A row of knots holds the frequencies and then the phases."""

    family = "wave"

    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        rates, phases = math.tau * knots[:, :count], math.tau * knots[:, count:]
        angle = rates * x + phases
        return [(-1) ** (n // 2) * rates**n * (angle.cos() if n % 2 else angle.sin()) for n in range(order + 1)]


class Polynomials(Knotted):
    """Sums of the first `terms` Chebyshev polynomials, or powers, of rate * (x - middle).

    A row of knots holds the middle, the rate, and then each feature's coefficients.
    """

    family = "polynomial"

    def __init__(self, terms: int, in_powers: bool = False) -> None:
        super().__init__(f"polynomials of degree {terms - 1}" + " in powers" * in_powers)
        self.terms, self.in_powers, self.constants = terms, in_powers, (float(in_powers),)

    def row_length(self, count: int) -> int:
        return 2 + count * self.terms

    def derivatives(self, x: Tensor, knots: Tensor, count: int, order: int) -> list[Tensor]:
        rate, coefficients = knots[:, 1:2], knots[:, 2:].unflatten(1, (count, self.terms)).unbind(2)
        u = (x - knots[:, :1]) * rate
        chebyshev = [[torch.full_like(u, n == 0)] for n in range(order + 1)]
        for k in range(self.terms - 1):
            for n, own in enumerate(chebyshev):
                raised = u * own[k] + n * rate * chebyshev[n - 1][k] if n else u * own[k]
                own.append(2 * raised - own[k - 1] if k and not self.in_powers else raised)
        return [functools.reduce(torch.add, map(torch.mul, own, coefficients)) for own in chebyshev]


# Kernels are cached by the object, so there is one for each kind.
splines, bumps, polynomials = functools.cache(Splines), functools.cache(Bumps), functools.cache(Polynomials)
SOFTMAX, WAVES = Softmax("gaussian bumps in a softmax"), Waves("sinusoids")
