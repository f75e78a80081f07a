"""Domains from data: fitting one, and noticing data that miss the default."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor


def fitted_domain(x: Tensor, in_features: int) -> Tensor:
    """(in_features, 2): each column's range, over all ranks if a process group is running."""
    rows = x.detach().reshape(-1, in_features)
    rows = rows.cpu()
    if len(rows):
        extremes = torch.stack([-rows.amin(0), rows.amax(0)]).double().nan_to_num(torch.inf, torch.inf, torch.inf)
    else:
        extremes = torch.full((2, in_features), -torch.inf, dtype=torch.float64)
    if dist.is_available() and dist.is_initialized():
        extremes = extremes.to(x.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
    lo, hi = -extremes[0].cpu(), extremes[1].cpu()
    if (lo > hi).any():
        raise ValueError("fit_domain needs at least one row")
    if bad := (~(hi - lo).isfinite()).nonzero().flatten().tolist():
        raise ValueError(f"fit_domain found NaN or infinite values in columns {_listed(bad)}")
    # A constant column gets a range around its value that float32 can resolve.
    margin = torch.where(lo == hi, (lo.abs() / 2).clamp(min=0.5), 0.0)
    return torch.stack([lo - margin, hi + margin], dim=1)


def check_unit_domain(x: Tensor) -> None:
    """Raise or warn if x misses (0, 1), where the features saturate and a network silently learns a constant."""
    outside = (x.detach().reshape(-1, x.shape[-1]) - 0.5).abs() - 0.5
    far = (outside > 1).float().mean(0)
    cure = "Call model.fit_domain(x) on the training inputs, pass domain=(lo, hi), or scale the data to (0, 1)."
    if far.mean() > 0.5:
        raise ValueError(f"{far.mean():.0%} of the inputs lie far outside the default domain (0, 1). {cure}")
    never_near = (outside > 0.25).all(0) & (len(outside) >= 16)
    if columns := ((far > 0.5) | never_near).nonzero().flatten().tolist():
        warnings.warn(
            f"Input columns {_listed(columns)} lie far outside the default domain (0, 1). {cure}", stacklevel=2
        )


def _listed(columns: list[int]) -> str:
    return str(columns) if len(columns) <= 20 else f"{columns[:20]} and {len(columns) - 20} more"
