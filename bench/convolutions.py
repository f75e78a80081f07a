"""Races of a stack of convolutions."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pukan_triton import PUKANConv2d

from .measure import Contestant, Race, Role
from .races import TRAINING, Settings, _eager_and_compiled, _train


class Stack(NamedTuple):
    images: int
    side: int
    channels: int
    centres: int
    depth: int


STACKS = (Stack(32, 32, 32, 8, 1), Stack(16, 32, 16, 20, 1), Stack(16, 32, 16, 8, 8))


class PlainConvolution(nn.Module):
    """A 3×3 layer on the domain (-2, 2), as one would write it in PyTorch."""

    def __init__(self, layer: PUKANConv2d) -> None:
        super().__init__()
        self.weight, self.width = nn.Parameter(layer.weight.detach().clone()), 4 * layer.eps
        self.centres = torch.linspace(-2, 2, layer.num_centers).to(layer.weight).view(-1, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = torch.softmax(-((x.unsqueeze(2) - self.centres) / self.width).square(), 2)
        return F.conv2d(features.flatten(1, 2), self.weight.flatten(1, 2), padding=1)


def convolution_races(stack: Stack, settings: Settings) -> Iterator[Race]:
    images, side, channels, centres, depth = stack
    keywords = {"num_centers": centres, "domain": (-2, 2), "backend": settings.backend, **settings.factory}
    layers = [PUKANConv2d(channels, channels, 3, padding=1, **keywords) for _ in range(depth)]
    x, v = torch.randn(2, images, channels, side, side, **settings.factory)
    models: list[tuple[str, Role, Any]] = [(layers[0].backend_for(x), "ours", nn.Sequential(*layers))]
    models += _eager_and_compiled("stack", nn.Sequential(*map(PlainConvolution, layers)), settings)
    x.requires_grad_()
    contestants = [Contestant(name, role, partial(_train, m, [x, *m.parameters()], v)) for name, role, m in models]

    bare = nn.Conv2d(channels * centres, channels, 3, padding=1, bias=False, **settings.factory)
    features = torch.rand(images, channels * centres, side, side, **settings.factory, requires_grad=True)

    def bare_convolutions() -> list[Tensor]:
        return [_train(bare, [features, bare.weight], v)[0] for _ in range(depth)]

    contestants.append(Contestant("bare convolution", "context", bare_convolutions))
    case = f"{images} of {side}×{side}, {channels}→{channels}, G {centres}, depth {depth}"
    yield Race("convolutions", case, TRAINING, contestants, settings.tolerance)
