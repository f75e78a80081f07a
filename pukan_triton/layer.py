"""The layer as a module."""

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from . import hosts, modes, ops
from .basis_layer import BasisLayer
from .fitting.refining import refined
from .functional import formula, stacked


class PUKANLayer(BasisLayer):
    """A Kolmogorov-Arnold layer from (*, in_features) to (*, out_features), on a partition-of-unity basis.

        y[o]  = sum_i sum_g weight[o, i, g] * psi_g(x[i])  (+ base_weight[o, i] * base_activation(x[i]) + bias[o])
        psi_g = phi_g / (sum_j phi_j + guard),   phi_g = k(distance to centre g / scale)

    Args:
        in_features, out_features: I and O, the widths of the input and the output.
        num_centers: G, spread evenly over the domain, ends included.
        basis: the profile k: "gaussian", "matern12", "matern32", "matern52", "sech2" or "cubic".
        scale: the profile's width in grid spacings. None is 1.5 times the lowest useful one.
        domain: one (lo, hi) pair, or one for each input. None lets the first training batches choose it.
        normalize: False makes psi = phi. The cubic basis is never normalised.
        guard: added to the denominator. At 0 the ratio is exact for every x.
        base_activation: an elementwise function that adds the base branch.
        bias: whether to add one. Normalised edges can hold a constant themselves.
        init: "lines" starts each edge as a straight line. "paper" is the paper's layer: random weights of std 1/(I*G),
            on (0, 1) unless a domain is given. "fan_in" is random weights of std 0.5/sqrt(I).
        backend: "auto", "triton", "native" or "reference".
        device, dtype: of the parameters, as for `nn.Linear`.
    """

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is Tensor:
            if modes.current() != "plain ops" and (parameters := self._stackable_parameters()):
                return stacked(x, [self.table_for_call(x)], parameters, self.backend)
        elif isinstance(x, fx.Proxy):
            return hosts.recorded_whole(self, x)
        return formula(x, None, self._sum_edges, self.base_activation, self.base_weight, self.bias)

    def _stackable_parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
        """As `stacked` takes them; or None if the base branch is not a plain SiLU."""
        base_weight, activation = None, self.base_activation
        if activation is F.silu or (type(activation) is nn.SiLU and modes.runs_only_forward(activation)):
            base_weight = self.base_weight
        elif activation is not None:
            return None
        weight = self._parameters.get("weight")  # a tenth of the time of `self.weight`, and absent if parametrized
        return self.weight if weight is None else weight, base_weight, self.bias

    def _sum_edges(self, z: Tensor) -> Tensor:
        return ops.apply(z, self.weight, self.table_for_call(ops.as_data(z)), self.backend)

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

    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> "PUKANLayer":
        """A copy with the same function. `num_centers`, x and `tolerance` are as for `PUKAN.refine`."""
        return refined([self], num_centers, x, tolerance)[0]


hosts.adapt_transformers_to(PUKANLayer)
