"""What the layer and the convolutions share: their keywords, parameters, start and domain."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import back_ends, modes, ops, starts
from .grid import Domain, Grid, ranks
from .grid.module import GridModule
from .grid.ranges import as_tensor, columns_where, fitted_domain
from .grid.settings import checked_count
from .ops.dispatch import DTYPES, MAX_FEATURES


class BasisLayer(GridModule):
    """Its weight is (out, in / groups, G, *taps). A layer has one group and no taps; see it for the arguments."""

    groups = 1
    kernel_size: tuple[int, ...] = ()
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

        edges = out_features, in_features // self.groups
        self.weight = parameter(*edges, num_centers, *self.kernel_size)
        self.base_weight = None if base_activation is None else parameter(*edges, *self.kernel_size)
        self.bias = parameter(out_features) if bias else None
        self._register_grid(grid, domain is not None or init == "paper", self.weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """New weights, on the grid that was last given, fitted or loaded. A domain that was left open is so again."""
        self.set_grid(self._starting_grid, self._starts_chosen)
        fan_in = self.in_features // self.groups * math.prod(self.kernel_size)
        lines = self._lines or starts.lone_lines(self.in_features, self.out_features)
        starts.initialise(self.weight, self.init, lines, self._starting_grid)
        if modes.has_values(self.weight):
            self.first_weights = self._sample_of_weight()
        if self.base_weight is not None:
            nn.init.uniform_(self.base_weight, -(fan_in**-0.5), fan_in**-0.5)  # as nn.Linear
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _check_input(self, x: Tensor) -> None:
        ops.check_input(x, self.in_features)

    def _like_a_layers_weight(self) -> Tensor:
        return ops.weight_like(self.weight, self.in_features, self.num_centers) if self.kernel_size else self.weight

    def backend_for(self, x: Tensor) -> str:
        """The name of the back end that a call on x would use."""
        return ops.backend_for(self.basis_input(x), self._like_a_layers_weight(), self.table_for_call(), self.backend)

    def fit_domain(self, x: Any) -> Self:
        """Set each input's domain to its range in x, a tensor, array or DataFrame, leaving out a few far outliers.

        Call it before training, and on every rank of a process group. A trained or loaded layer keeps its function:
        it stays as it is if x lies in its domain, and raises if not.
        """
        self._check_input(x := as_tensor(x))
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
        if self.training and self._is_choosing() and not self.domain_chosen:
            self.keep_domain(z)
        return ops.features(z, self._like_a_layers_weight(), self.table_for_call(), self.backend)

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """The sum of the edges' magnitudes plus their entropy. It favours few strong edges.

        A magnitude is the mean distance of an edge's weights from their own mean, so a constant edge costs nothing.

        Args:
            regularize_activation, regularize_entropy: the factors of the sum and of the entropy.
        """
        weight = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
        magnitudes = (weight - weight.mean(2, keepdim=True)).abs().mean(2)
        total = magnitudes.sum()
        shares = magnitudes / total.clamp(min=1e-18)
        return regularize_activation * total - regularize_entropy * (shares * shares.clamp(min=1e-18).log()).sum()

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}, num_centers={self.num_centers}, bias={self.bias is not None}"
        try:
            grid = self.grid
        except ValueError as error:
            return f"{sizes}, {error}"
        domain = grid.domain[0] if len(grid.domain) == 1 else "per input"
        return f"{sizes}, basis={grid.basis!r}, scale={grid.scale:g}, domain={domain}, normalize={grid.normalize}"


ranks.adapt_ddp()
