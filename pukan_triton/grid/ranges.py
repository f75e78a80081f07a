"""Domains from data."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_MOST_OUTLIERS = 0.05  # the share of a column, at each end, that can be left out


def as_tensor(data: Any) -> Tensor:
    """A tensor as it is; an array, DataFrame or list in float64."""
    if isinstance(data, Tensor):
        return data
    try:
        return torch.from_numpy(np.array(data, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise TypeError(f"x must be a tensor, an array or a DataFrame of numbers: {error}") from None


def fitted_domain(x: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each column's range without its outliers, over all ranks if a process group is running."""
    rows = x.detach().reshape(-1, x.shape[-1])
    rows = rows if rows.is_floating_point() else rows.cpu().double()
    least, most = robust_range(rows)
    spoilt = ~rows.isfinite().all(0).cpu()
    extremes = torch.stack([-least, most]).masked_fill(spoilt, torch.inf)
    if dist.is_available() and dist.is_initialized():
        extremes = maximum_over_ranks(extremes, device, dist.group.WORLD)
    if columns := (extremes == torch.inf).any(0).nonzero().flatten().tolist():
        raise ValueError(f"fit_domain found NaN or infinite values in columns {listed(columns)}")
    if (extremes == -torch.inf).any():
        raise ValueError("fit_domain needs at least one row")
    return widened_where_constant(-extremes[0], extremes[1])


def robust_range(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value, in float64 on the CPU, short of any few that lie beyond a wide gap.

    A gap is wide if it exceeds the extent of the data before it. A heavy tail has large gaps by nature, so the bar
    rises with that extent's ratio to the bulk's.
    """
    if not len(rows):
        nothing = torch.full(rows.shape[1:], torch.inf, dtype=torch.float64, device="cpu")
        return nothing, -nothing
    count = 1 + int(_MOST_OUTLIERS * len(rows))
    # Each runs from the edge of the bulk outward, and the low end is mirrored.
    low, high = (rows.topk(count, 0, largest).values.cpu().double().flip(0) for largest in (False, True))

    def last_kept(tail: Tensor, other_edge: Tensor) -> Tensor:
        extent = tail - other_edge
        wide = (tail.diff(dim=0) > extent[:-1] * (extent[:-1] / extent[0])) & (extent[0] > 0)
        return tail.gather(0, (wide.cumsum(0) == 0).sum(0, keepdim=True))[0]

    return -last_kept(-low, -high[0]), last_kept(high, low[0])


def widened_where_constant(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """A constant column gets a range around its value that float32 can resolve."""
    margin = torch.where(least == most, (least.abs() / 2).clamp(min=0.5), 0.0)
    return least - margin, most + margin


def maximum_over_ranks(values: Tensor, device: torch.device, group: Any) -> Tensor:
    """Of float64 values on the CPU. They travel by the model's device, unless that has no float64."""
    values = values.clone() if device.type in ("mps", "meta") else values.to(device, copy=True)
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.cpu()


def listed(columns: list[int]) -> str:
    return str(columns) if len(columns) <= 20 else f"{columns[:20]} and {len(columns) - 20} more"
