"""Our own stand-ins for other libraries' layers: the same attribute names and maths, none of their code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PaperStandIn(nn.Module):
    """The paper author's four layers."""

    centers: Tensor

    def __init__(
        self, inputs: int, outputs: int, count: int = 10, nu: int | None = None, normalise: bool = True
    ) -> None:
        super().__init__()
        self.coeffs = nn.Parameter(torch.randn(inputs, outputs, count) / inputs)
        self.register_buffer("centers", torch.linspace(0, 1, count))
        self.eps, self.normalise = 1.5 / (count - 1), normalise
        if nu is not None:
            self.nu = nu

    def set_eps(self, eps: float) -> None:
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        s = (x.reshape(-1, len(self.coeffs)).unsqueeze(2) - self.centers) / self.eps
        if hasattr(self, "nu"):
            r = s.abs() * math.sqrt(2 * self.nu)
            phi = (1 + r * (self.nu > 1) + r * r * (self.nu > 3) / 3) * torch.exp(-r)
        else:
            phi = torch.exp(-s * s)
        if self.normalise:
            phi = phi / (1e-12 + phi.sum(2, keepdim=True))
        return torch.tensordot(phi, self.coeffs, ([1, 2], [0, 2]))


class _Bumps(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.grid = nn.Parameter(torch.linspace(-2, 2, count), requires_grad=False)
        self.denominator = 4 / (count - 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-1) - self.grid).div(self.denominator).square().neg().exp()


class FastKANStandIn(nn.Module):
    def __init__(self, inputs: int, outputs: int, count: int = 8, norm: bool = True, base: bool = True) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(inputs) if norm else None
        self.rbf = _Bumps(count)
        self.spline_linear = nn.Linear(inputs * count, outputs, bias=False)
        self.base_linear = nn.Linear(inputs, outputs) if base else None

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        y = self.spline_linear(self.rbf(self.layernorm(x) if self.layernorm and use_layernorm else x).flatten(-2))
        return y if self.base_linear is None else y + self.base_linear(F.silu(x))


class EfficientKANStandIn(nn.Module):
    grid: Tensor

    def __init__(self, inputs: int, outputs: int, intervals: int = 5, degree: int = 3) -> None:
        super().__init__()
        self.degree, self.base_activation = degree, nn.SiLU()
        self.register_buffer(
            "grid", (torch.arange(-degree, intervals + degree + 1) * (2 / intervals) - 1).repeat(inputs, 1)
        )
        self.base_weight = nn.Parameter((2 * torch.rand(outputs, inputs) - 1) / math.sqrt(inputs))
        self.spline_weight = nn.Parameter(0.1 * torch.randn(outputs, inputs, intervals + degree))
        self.spline_scaler = nn.Parameter((2 * torch.rand(outputs, inputs) - 1) / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        at, knots = x.unsqueeze(-1), self.grid
        splines = torch.logical_and(knots[:, :-1] <= at, at < knots[:, 1:]).to(x.dtype)
        for span in range(2, self.degree + 2):
            start, end = knots[:, :-span], knots[:, span:]
            up, down = (at - start) / (knots[:, span - 1 : -1] - start), (end - at) / (end - knots[:, 1 : 1 - span])
            splines = up * splines[..., :-1] + down * splines[..., 1:]
        weight = (self.spline_scaler.unsqueeze(2) * self.spline_weight).flatten(1)
        return F.linear(splines.flatten(-2), weight) + F.linear(self.base_activation(x), self.base_weight)

    @torch.no_grad()
    def update_grid(self, x: Tensor) -> None:
        """Crowd the knots toward each column's mean."""
        offsets = self.grid - x.mean(0).unsqueeze(1)
        self.grid.sub_(0.3 * offsets.tanh())

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        return regularize_activation * self.spline_weight.abs().mean(2).sum()


class PolynomialStandIn(nn.Module):
    """Legendre polynomials of tanh(x) by their recurrence, which can be trained."""

    def __init__(self, inputs: int, outputs: int, degree: int = 4, trained: bool = False) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.randn(inputs, outputs, degree + 1) / inputs)
        self.degree, self.bend = degree, nn.Parameter(torch.zeros(degree)) if trained else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.tanh()
        terms = [torch.ones_like(x), x]
        for n in range(1, self.degree):
            lag = n if self.bend is None else n + self.bend[n]
            terms.append(((2 * n + 1) * x * terms[-1] - lag * terms[-2]) / (n + 1))
        return torch.einsum("...id,iod->...o", torch.stack(terms, -1), self.coefficients)


class FourierStandIn(nn.Module):
    """Multiplied and summed, with no matrix product."""

    def __init__(self, inputs: int, outputs: int, count: int = 5) -> None:
        super().__init__()
        self.cosines, self.sines = (
            nn.Parameter(torch.randn(outputs, inputs, count) / inputs / count) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        angles = x[..., None, :, None] * torch.arange(1, self.sines.shape[2] + 1, device=x.device)
        return (angles.cos() * self.cosines + angles.sin() * self.sines).sum((-2, -1))


class ConvolutionStandIn(nn.Module):
    """Gaussians of each channel, then a convolution over all the features."""

    def __init__(self, inputs: int, outputs: int, count: int = 8, rank: int = 2, **settings: Any) -> None:
        super().__init__()
        self.in_channels, self.bumps = inputs, _Bumps(count)
        kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
        self.convolution = kind(inputs * count, outputs, **{"kernel_size": 3, "padding": 1, **settings})

    def forward(self, x: Tensor) -> Tensor:
        return self.convolution(self.bumps(x).movedim(-1, 2).flatten(1, 2))


def stack(layer: Callable[..., nn.Module], widths: Sequence[int], **keywords: Any) -> nn.Sequential:
    return nn.Sequential(*[layer(a, b, **keywords) for a, b in zip(widths, widths[1:], strict=False)])
