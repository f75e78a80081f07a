"""The same layer in plain PyTorch, written to be as fast as PyTorch allows. It shares no code with the package."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pukan_triton import PUKANLayer

LAYOUTS = {"(B, I, G)": -1, "(B, G, I)": -2}  # the axis of the centres
_MATERN = {"matern12": (math.sqrt(2), 0.0, 0.0), "matern32": (math.sqrt(6), 1.0, 0.0)}
_MATERN["matern52"] = (math.sqrt(10), 1.0, 1 / 3)


class PlainLayer(nn.Module):
    """A copy of a normalised or cubic layer on (0, 1), with its weight stored to suit the layout."""

    def __init__(self, layer: PUKANLayer, axis: int) -> None:
        super().__init__()
        self.axis, self.basis, self.scale, self.last = axis, layer.basis, layer.scale, layer.num_centers - 1
        self.weight = nn.Parameter(layer.weight.detach().transpose(-1, axis).flatten(1).clone())
        self.activation = layer.base_activation
        self.base_weight = None if layer.base_weight is None else nn.Parameter(layer.base_weight.detach().clone())
        centres = torch.arange(layer.num_centers, device=layer.weight.device) / torch.tensor(layer.scale).double()
        self.centres = centres.to(torch.promote_types(layer.weight.dtype, torch.float32))
        self.centres = self.centres.view(-1, *[1] * (-1 - axis))

    def forward(self, x: Tensor) -> Tensor:
        y = self.contract(self.features(x))
        if self.activation is None or self.base_weight is None:
            return y
        return y + nn.functional.linear(self.activation(x), self.base_weight)

    def contract(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features.flatten(-2).to(self.weight.dtype), self.weight)

    def offsets(self, x: Tensor) -> Tensor:
        return (x.to(self.centres.dtype) * (self.last / self.scale)).unsqueeze(self.axis) - self.centres

    def features(self, x: Tensor) -> Tensor:
        s = self.offsets(x)
        if self.basis == "gaussian":  # faster than exp / sum, eager and compiled, and right outside the domain
            return torch.softmax(-s.square(), self.axis)
        if self.basis == "cubic":
            return ((2 - s.abs()).relu() ** 3 - 4 * (1 - s.abs()).relu() ** 3) / 6
        if self.basis == "sech2":  # 1 - tanh² would round to 0 in the tails
            phi = torch.sigmoid(2 * s) * torch.sigmoid(-2 * s)
        else:
            rate, linear, quadratic = _MATERN[self.basis]
            r = rate * s.abs()
            phi = torch.exp(-r) * (1 + r * (linear + quadratic * r)) if linear else torch.exp(-r)
        return phi / phi.sum(self.axis, keepdim=True)

    def feature_derivatives(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """psi, psi' and psi'' in closed form, for "gaussian" and "matern52"."""
        s, gain = self.offsets(x), self.last / self.scale
        psi = self.features(x)
        if self.basis == "gaussian":  # phi' / phi and phi'' / phi
            slope = -2 * gain * s
            curvature = slope.square() - 2 * gain**2
        else:
            r, factor = math.sqrt(10) * s.abs(), 10 / 3
            polynomial = 1 + r * (1 + r / 3)
            slope = -factor * gain * s * (1 + r) / polynomial
            curvature = factor * gain**2 * (r * r - r - 1) / polynomial
        mean_slope, mean_curvature = ((psi * ratio).sum(self.axis, keepdim=True) for ratio in (slope, curvature))
        first = psi * (slope - mean_slope)
        return psi, first, psi * (curvature - mean_curvature) - 2 * first * mean_slope


def plain_network(layers: Sequence[nn.Module] | nn.ModuleList, axis: int) -> nn.Sequential:
    return nn.Sequential(*[PlainLayer(layer, axis) for layer in layers if isinstance(layer, PUKANLayer)])


def forward_laplacian(network: nn.Sequential, x: Tensor) -> tuple[Tensor, Tensor]:
    """Value and Laplacian, carrying only the d slopes and their one summed curvature from layer to layer."""
    slopes, laplacian = torch.eye(x.shape[1], dtype=x.dtype, device=x.device).unsqueeze(1), torch.zeros_like(x)
    for layer in network:
        assert isinstance(layer, PlainLayer)
        psi, first, second = layer.feature_derivatives(x)
        squares = slopes.square().sum(0).unsqueeze(layer.axis)
        laplacian = layer.contract(second * squares + first * laplacian.unsqueeze(layer.axis))
        x, slopes = layer.contract(psi), layer.contract(first * slopes.unsqueeze(layer.axis))
    return x, laplacian
