"""The layer as a module."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import back_ends, checkpoint, functional
from .domain import fitted_domain
from .grid import Domain, Grid, checked_count
from .refining import refined

INITS = ("paper", "fan_in")


class PUKANLayer(nn.Module):
    """A Kolmogorov-Arnold layer from (*, in_features) to (*, out_features), on a partition-of-unity basis.

        y[o]  = sum_i sum_g weight[o, i, g] * psi_g(x[i])  (+ base_weight[o, i] * base_activation(x[i]) + bias[o])
        psi_g = phi_g / (sum_j phi_j + guard),   phi_g = k(distance to centre g / scale)

    Args:
        num_centers: G, spread evenly over the domain, ends included.
        basis: the profile k: "gaussian", "matern12", "matern32", "matern52" or "cubic".
        scale: the profile's width in grid spacings. None is 1.5 times the lowest useful one.
        domain: one (lo, hi) pair, or one for each input. None is (0, 1).
        normalize: False makes psi = phi. The cubic basis is never normalised.
        guard: added to the denominator. At 0 the ratio is exact for every x.
        base_activation: an elementwise function that adds the base branch.
        init: "paper" (std 1/(I*G)) suits smooth regression, "fan_in" (std 0.5/sqrt(I)) deep stacks.
        backend: "auto", "triton", "native" or "reference".
    """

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
        init: str = "paper",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checked_count("in_features", in_features, 1, functional.MAX_FEATURES)
        self.out_features = checked_count("out_features", out_features, 1, functional.MAX_FEATURES)
        self.grid = Grid.create(in_features, num_centers, basis, scale, domain, normalize, guard)
        self.backend = back_ends.checked_name(backend)
        if init not in INITS:
            raise ValueError(f"init must be one of {', '.join(INITS)}; got {init!r}")
        if dtype is not None and dtype not in functional.DTYPES:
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
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = self.in_features
        std = 1 / (fan_in * self.num_centers) if self.init == "paper" else 0.5 / math.sqrt(fan_in)
        nn.init.normal_(self.weight, std=std)
        if self.base_weight is not None:
            nn.init.uniform_(self.base_weight, -(fan_in**-0.5), fan_in**-0.5)  # as nn.Linear
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.apply(x, self.weight, self.grid, self.backend)
        return functional.add_base(y, x, self.base_activation, self.base_weight, self.bias)

    def backend_for(self, x: Tensor) -> str:
        """The name of the back end that a call on x would use."""
        return functional.backend_for(x, self.weight, self.grid, self.backend)

    def fit_domain(self, x: Tensor) -> "PUKANLayer":
        """Set each input's domain to its range in x. Call it before training, and on every rank of a process group."""
        domain = fitted_domain(self.basis_input(x), self.in_features)
        self.grid = Grid.create(
            self.in_features, self.num_centers, self.basis, self.scale, domain, self.normalize, self.guard
        )
        return self

    def basis_input(self, x: Tensor) -> Tensor:
        """What the basis receives for the input x. A converted layer may put a LayerNorm here."""
        return x

    def features(self, x: Tensor) -> Tensor:
        """psi at x, (*, I, G): the layer is linear in these."""
        return functional.features(self.basis_input(x), self.weight, self.grid, self.backend)

    def kernel(self, x: Tensor, z: Tensor) -> Tensor:
        """K[n, m] = sum_i psi(x[n, i]) · psi(z[m, i]), for x (N, I) and z (M, I)."""
        as_weight = self.features(z).reshape(-1, self.in_features, self.num_centers)
        return functional.apply(self.basis_input(x), as_weight, self.grid, self.backend)

    def edges(self, t: Tensor) -> Tensor:
        """Every edge's curve, base branch included, (len(t), O, I). t is one list of points, or (T, I) for one each."""
        t = torch.as_tensor(t).to(self.weight)
        t = t.unsqueeze(1).expand(-1, self.in_features) if t.dim() == 1 else t
        if t.dim() != 2:
            raise ValueError(f"t must have shape (points,) or (points, {self.in_features}); got {tuple(t.shape)}")
        curves = torch.einsum("tig,oig->toi", functional.features(t, self.weight, self.grid, self.backend), self.weight)
        if self.base_activation is None or self.base_weight is None:
            return curves
        return curves + self.base_activation(t.clone()).unsqueeze(1) * self.base_weight

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """The sum of the edges' magnitudes (mean |weight|) plus their entropy. It favours few strong edges."""
        magnitudes = self.weight.abs().mean(-1, dtype=torch.promote_types(self.weight.dtype, torch.float32))
        total = magnitudes.sum()
        shares = magnitudes / total.clamp(min=1e-18)
        return regularize_activation * total - regularize_entropy * (shares * shares.clamp(min=1e-18).log()).sum()

    def refine(self, num_centers: int, x: Tensor | None = None) -> "PUKANLayer":
        """A copy on a finer grid, with the same function to 1e-3 on the domain and on x; or an error."""
        return refined([self], num_centers, x)[0]

    def replace_grid(self, grid: Grid, weight: Tensor) -> None:
        """Take a new grid and the weight that goes with it. The `Parameter` object stays the same."""
        self.weight.grad = None
        # Autograd remembers a leaf's shape while an old graph is alive, and forgets it only on a change of dtype.
        self.weight.data = weight.new_empty(0, dtype=torch.complex64)
        self.grid, self.weight.data = grid, weight

    @property
    def num_centers(self) -> int:
        return self.grid.num_centers

    @property
    def basis(self) -> str:
        return self.grid.basis

    @property
    def scale(self) -> float:
        return self.grid.scale

    @property
    def eps(self) -> float:
        """The paper's shape parameter: the scale as a share of the domain."""
        return self.scale / (self.num_centers - 1)

    @property
    def domain(self) -> tuple[float, float] | tuple[tuple[float, float], ...]:
        return self.grid.domain[0] if len(self.grid.domain) == 1 else self.grid.domain

    @property
    def normalize(self) -> bool:
        return self.grid.normalize

    @property
    def guard(self) -> float:
        return self.grid.guard

    def extra_repr(self) -> str:
        domain = self.domain if len(self.grid.domain) == 1 else "per input"
        return (
            f"{self.in_features}, {self.out_features}, num_centers={self.num_centers}, basis={self.basis!r}, "
            f"scale={self.scale:g}, domain={domain}, normalize={self.normalize}, bias={self.bias is not None}"
        )

    def get_extra_state(self) -> Tensor:
        return checkpoint.encode(self.grid, self.in_features)

    def set_extra_state(self, state: Any) -> None:
        self.grid = checkpoint.decode(state, self.in_features)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Weights mean nothing on another grid, so load both or neither, under strict=False too.
        errors: list[str] = args[-1]
        try:
            self._check_saved_grid(state_dict, prefix)
        except ValueError as error:
            errors.append(f"{prefix}_extra_state: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _check_saved_grid(self, state_dict: dict[str, Any], prefix: str) -> None:
        weight = state_dict.get(prefix + "weight")
        if prefix + "_extra_state" not in state_dict:
            if weight is not None:
                raise ValueError("missing, so the weight's grid is unknown; to set it alone, use layer.weight.copy_")
            return
        saved = checkpoint.decode(state_dict[prefix + "_extra_state"], self.in_features)
        if saved.num_centers != self.num_centers:
            raise ValueError(f"the checkpoint has {saved.num_centers} centres, and the layer {self.num_centers}")
        if weight is not None and weight.shape != self.weight.shape:
            raise ValueError(f"its weight has shape {tuple(weight.shape)}, and the layer's {tuple(self.weight.shape)}")
