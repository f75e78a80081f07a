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
    group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    extremes = gathered(extremes, device, group).amax(0)
    if columns := columns_where((extremes == torch.inf).any(0)):
        raise ValueError(f"fit_domain found NaN or infinite values in columns {columns}")
    if (extremes == -torch.inf).any():
        raise ValueError("fit_domain needs at least one row")
    return widened_where_constant(-extremes[0], extremes[1])


def robust_range(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value, in float64 on the CPU, short of any few that lie beyond a wide gap."""
    if not len(rows):
        nothing = torch.full(rows.shape[1:], torch.inf, dtype=torch.float64, device="cpu")
        return nothing, -nothing
    return range_of_tails(*tails(rows, tail_length(len(rows))))


def tail_length(rows: int) -> int:
    """The possible outliers at one end, and the first value of the bulk."""
    return 1 + int(_MOST_OUTLIERS * rows)


def tails(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest values, from the extreme inward."""
    low, high = (rows.topk(count, 0, largest).values.cpu().double() for largest in (False, True))
    return low, high


def range_of_tails(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """A gap is wide if it exceeds the extent of the data before it. A heavy tail has large gaps by nature, so the bar
    rises with that extent's ratio to the bulk's; and with the scarcity of values, which makes that ratio unsure."""

    def last_kept(outward: Tensor, other_edge: Tensor) -> Tensor:
        extent = outward - other_edge
        bar = extent[:-1] * (extent[:-1] / extent[0]) * max(1, 16 / len(outward))
        is_wide = (outward.diff(dim=0) > bar) & (extent[0] > 0)
        return outward.gather(0, (is_wide.cumsum(0) == 0).sum(0, keepdim=True))[0]

    return -last_kept(-low.flip(0), -high[-1]), last_kept(high.flip(0), low[-1])


def widened_where_constant(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """A constant column gets a range around its value that float32 can resolve."""
    margin = torch.where(least == most, (least.abs() / 2).clamp(min=0.5), 0.0)
    return least - margin, most + margin


def gathered(values: Tensor, device: torch.device, group: Any) -> Tensor:
    """Every rank's float64 values, stacked on the CPU. They travel by the model's device, unless it has no float64."""
    if group is None:
        return values.unsqueeze(0)
    values = values if device.type in ("mps", "meta") else values.to(device)
    everyone = [torch.empty_like(values) for _ in range(group.size())]
    dist.all_gather(everyone, values, group)
    return torch.stack(everyone).cpu()


def columns_where(is_affected: Tensor) -> str:
    """For a message; empty if there are none."""
    columns = is_affected.nonzero().flatten().tolist()
    return f"{columns[:20]} and {len(columns) - 20} more" if len(columns) > 20 else str(columns or "")
