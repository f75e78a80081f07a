"""A layer's first weights.

With "lines", each edge starts as a straight line and the slopes form a random orthogonal matrix, so a stack of any
depth starts as a well-conditioned linear map. A layer's outputs get a domain of ±√inputs: an Adam step moves them in
proportion to the number of inputs, and must not carry them across many centres.
"""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import back_ends, functional, ops
from .bases import BASES
from .grid import Grid
from .grid.evidence import least_room

INITS = ("lines", "paper", "fan_in")
WIDEST_FIRST_SCALE = 3.0  # times the basis's lowest


class Lines(NamedTuple):
    """As the inputs cross their domain, the outputs move over about `middle` ± `reach`."""

    reach: float
    middle: float = 0.0


def hidden_reach(inputs: int) -> float:
    """Half the width of the default domain for the outputs of a layer with so many inputs."""
    return math.sqrt(inputs)


def first_scale(inputs: int, basis: str) -> float | None:
    """The scale of a network's first layer. With many inputs, narrow bumps would memorise the rows."""
    if inputs <= 4 or not isinstance(basis, str) or basis not in BASES or not BASES[basis].has_scale:
        return None
    return BASES[basis].lowest_scale * min(inputs / 3, WIDEST_FIRST_SCALE)


def lone_lines(inputs: int, outputs: int) -> Lines:
    """For a layer that does not know what comes before or after it. Between layers of one width, its gain is 1."""
    return Lines(least_room(min(inputs, outputs)))


def network_lines(grids: list[Grid], widths: list[int]) -> list[Lines]:
    """The first layer uses little of the next domain, which leaves room to grow; the next ones pass that share on."""
    lines = []
    for index, following in enumerate(grids[1:]):
        lo, hi = map(statistics.fmean, zip(*following.domain, strict=True))
        share = 1.0 if index else 0.5 / hidden_reach(widths[0])
        lines.append(Lines(share * (hi - lo) / 2, (lo + hi) / 2))
    # A regression is most accurate from an almost flat start, while a classifier needs its classes to differ.
    # The deeper it is, the less: a steep last layer makes a deep stack unsteady.
    slope = min(0.003 + 0.06 * (widths[-1] - 1), max(0.2, 1 / len(grids)), 0.5)
    return [*lines, Lines(slope * hidden_reach(widths[-3]) if lines else slope)]


@torch.no_grad()
def initialise(weight: Tensor, init: str, lines: Lines, grid: Grid) -> None:
    outputs, channels, centres, *taps = weight.shape
    inputs = channels * math.prod(taps)
    if init != "lines":
        nn.init.normal_(weight, std=1 / (inputs * centres) if init == "paper" else 0.5 / math.sqrt(inputs))
    elif not weight.is_meta:
        # On the CPU, since not every device has a QR decomposition, and none has it for half types.
        slopes = nn.init.orthogonal_(torch.empty(outputs, inputs, 1, dtype=torch.float32, device="cpu"))
        slopes *= lines.reach * math.sqrt(max(1, outputs / inputs))
        ramp = torch.linspace(-1, 1, centres, dtype=torch.float32, device=weight.device)
        start = (slopes.to(weight.device) * ramp).add_(lines.middle / inputs).div_(_sum_of_features(grid))
        start = start.view(outputs, channels, *taps, centres).movedim(-1, 2)
        if hasattr(weight, "device_mesh"):  # sharded by FSDP
            start = torch.distributed.tensor.distribute_tensor(start, weight.device_mesh, weight.placements)  # type: ignore[attr-defined]
        weight.copy_(start)


def _sum_of_features(grid: Grid) -> Tensor | float:
    """On the middle centre."""
    if grid.normalize:
        return 1.0
    x = torch.tensor([grid.num_centers // 2], dtype=torch.float32, device="cpu")
    in_spacings = functional.table_of(grid.on_range(0 * x, 0 * x + grid.num_centers - 1), 1, x)
    return ops.features(x, x.expand(1, 1, grid.num_centers), in_spacings, back_ends.FALLBACK).sum()
