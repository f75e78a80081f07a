"""The layer as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import back_ends, modes, ops, starts
from .fitting.refining import refined
from .functional import formula
from .grid import Domain, Grid
from .grid.module import GridModule
from .grid.ranges import as_tensor, columns_where, fitted_domain
from .grid.settings import checked_count
from .ops.dispatch import DTYPES, MAX_FEATURES


class PUKANLayer(GridModule):
    """A Kolmogorov-Arnold layer from (*, in_features) to (*, out_features), on a partition-of-unity basis.

        y[o]  = sum_i sum_g weight[o, i, g] * psi_g(x[i])  (+ base_weight[o, i] * base_activation(x[i]) + bias[o])
        psi_g = phi_g / (sum_j phi_j + guard),   phi_g = k(distance to centre g / scale)

    Args:
        num_centers: G, spread evenly over the domain, ends included.
        basis: the profile k: "gaussian", "matern12", "matern32", "matern52", "sech2" or "cubic".
        scale: the profile's width in grid spacings. None is 1.5 times the lowest useful one.
        domain: one (lo, hi) pair, or one for each input. None lets the first training batches choose it.
        normalize: False makes psi = phi. The cubic basis is never normalised.
        guard: added to the denominator. At 0 the ratio is exact for every x.
        base_activation: an elementwise function that adds the base branch.
        init: "lines" starts each edge as a straight line. "paper" is the paper's layer: random weights of std 1/(I*G),
            on (0, 1) unless a domain is given. "fan_in" is random weights of std 0.5/sqrt(I).
        backend: "auto", "triton", "native" or "reference".
    """

    _lines: starts.Lines | None = None  # set by a network, which knows the next layer's domain

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_centers: int = 20,
        *,
        basis: str = "gaussian",
        scale: float | None = None,
        domain: Domain | None = None,
        normalize: bool = True,
        guard: float = 0.0,
        base_activation: Callable[[Tensor], Tensor] | None = None,
        bias: bool = False,
        init: str = "lines",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checked_count("in_features", in_features, 1, MAX_FEATURES)
        self.out_features = checked_count("out_features", out_features, 1, MAX_FEATURES)
        grid = Grid.create(in_features, num_centers, basis, scale, domain, normalize, guard)
        self.backend = back_ends.checked_name(backend)
        if init not in starts.INITS:
            raise ValueError(f"init must be one of {', '.join(starts.INITS)}; got {init!r}")
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype must be float32, float64, bfloat16 or float16; got {dtype!r}")
        if base_activation is not None and (isinstance(base_activation, type) or not callable(base_activation)):
            raise ValueError(f"base_activation must be a function or module such as nn.SiLU(); got {base_activation!r}")
        self.init = init
        self.base_activation = base_activation

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_features, in_features, num_centers)
        self.base_weight = None if base_activation is None else parameter(out_features, in_features)
        self.bias = parameter(out_features) if bias else None
        self._register_grid(grid, domain is not None or init == "paper", self.weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """New weights, on the grid that was last given, fitted or loaded. A domain that was left open is so again."""
        self.set_grid(self._starting_grid, self._starts_chosen)
        fan_in = self.in_features
        lines = self._lines or starts.lone_lines(fan_in, self.out_features)
        starts.initialise(self.weight, self.init, lines, self._starting_grid)
        if modes.has_values(self.weight):
            self.first_weights = self._sample_of_weight()
        if self.base_weight is not None:
            nn.init.uniform_(self.base_weight, -(fan_in**-0.5), fan_in**-0.5)  # as nn.Linear
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return formula(x, None, self._sum_edges, self.base_activation, self.base_weight, self.bias)

    def _sum_edges(self, z: Tensor) -> Tensor:
        weight = self._parameters.get("weight")  # a tenth of the time of `self.weight`, and absent if parametrized
        grid = self.table_for_call(z if type(z) is Tensor else ops.as_data(z))
        return ops.apply(z, self.weight if weight is None else weight, grid, self.backend)

    def backend_for(self, x: Tensor) -> str:
        """The name of the back end that a call on x would use."""
        return ops.backend_for(x, self.weight, self.table_for_call(), self.backend)

    def fit_domain(self, x: Any) -> "PUKANLayer":
        """Set each input's domain to its range in x, a tensor, array or DataFrame, leaving out a few far outliers.

        Call it before training, and on every rank of a process group. A trained or loaded layer keeps its function:
        it stays as it is if x lies in its domain, and raises if not.
        """
        ops.check_input(x := as_tensor(x), self.in_features)
        grid, (least, most) = self.grid, fitted_domain(self.basis_input(x), self.weight.device)
        if self.is_untrained:
            self.set_grid(grid.on_range(least, most))
            return self
        lo, hi = grid.bounds()
        slack = (hi - lo) / (grid.num_centers - 1) / 2
        if columns := columns_where((least < lo - slack) | (most > hi + slack)):
            raise ValueError(
                f"columns {columns} of x leave the domain of a trained or loaded layer, and a new domain would "
                "change its function. Call fit_domain before training and loading; or call reset_parameters() first to "
                "start again; or use refine(num_centers, x), which widens the domain and keeps the function."
            )
        self.set_grid(grid)
        return self

    def features(self, x: Tensor) -> Tensor:
        """psi at x, (*, I, G): the layer is linear in these. Weights may be fitted to them, so an open domain is
        chosen here, and kept."""
        ops.check_input(z := self.basis_input(x), self.in_features)
        if self._watching and self.training and modes.can_wait_for(self.grid_table) and not self.domain_chosen:
            self.keep_domain(z)
        return ops.features(z, self.weight, self.table_for_call(), self.backend)

    def kernel(self, x: Tensor, z: Tensor) -> Tensor:
        """K[n, m] = sum_i psi(x[n, i]) · psi(z[m, i]), for x (N, I) and z (M, I)."""
        as_weight = self.features(z).reshape(-1, self.in_features, self.num_centers)
        return ops.apply(self.basis_input(x), as_weight, self.table_for_call(), self.backend)

    def edges(self, t: Tensor) -> Tensor:
        """Every edge's curve, base branch included, (len(t), O, I). t is one list of points, or (T, I) for one each."""
        t = torch.as_tensor(t, dtype=self.weight.dtype, device=self.weight.device)
        t = t.unsqueeze(1).expand(-1, self.in_features) if t.dim() == 1 else t
        if t.dim() != 2:
            raise ValueError(f"t must have shape (points,) or (points, {self.in_features}); got {tuple(t.shape)}")
        features = ops.features(t, self.weight, self.table_for_call(), self.backend)
        curves = torch.einsum("tig,oig->toi", features, self.weight)
        if self.base_activation is None or self.base_weight is None:
            return curves
        return curves + self.base_activation(t.clone()).unsqueeze(1) * self.base_weight

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """The sum of the edges' magnitudes plus their entropy. It favours few strong edges.

        A magnitude is the mean distance of an edge's weights from their own mean, so a constant edge costs nothing.
        """
        weight = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
        magnitudes = (weight - weight.mean(-1, keepdim=True)).abs().mean(-1)
        total = magnitudes.sum()
        shares = magnitudes / total.clamp(min=1e-18)
        return regularize_activation * total - regularize_entropy * (shares * shares.clamp(min=1e-18).log()).sum()

    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> "PUKANLayer":
        """A copy on a finer grid, with the same function on the domain and on x. See `PUKAN.refine`."""
        return refined([self], num_centers, x, tolerance)[0]

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}, num_centers={self.num_centers}, bias={self.bias is not None}"
        try:
            grid = self.grid
        except ValueError as error:
            return f"{sizes}, {error}"
        domain = grid.domain[0] if len(grid.domain) == 1 else "per input"
        return f"{sizes}, basis={grid.basis!r}, scale={grid.scale:g}, domain={domain}, normalize={grid.normalize}"
