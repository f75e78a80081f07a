"""Choosing a domain from the first training batches, for a layer that was given none.

Edges are flat outside the domain, so a wrong one would silently learn a constant. The first batch sets it. Later ones
widen it while little has been learned, and are then watched a while longer: data that still leave it get an error.
"""

import math
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import modes
from . import ranges, table

WIDENING_CALLS, WIDENING_ROWS = 32, 1000  # the domain may change until both are reached
WATCHED_CALLS = 64
_SPREADS = 5  # the standard deviations of a learned input that its domain reaches on each side
_ENOUGH_ROWS = 16  # to tell a trend from chance
_TINY_SPAN = 0.05  # data in (0, 1) that span less would fall between two of the default centres


class Evidence(NamedTuple):
    """What the batches so far have shown, for each input. It is a buffer, so that DDP keeps all ranks' alike."""

    calls: Tensor  # 0 when nothing is being watched
    rows: Tensor
    least: Tensor
    most: Tensor
    strays: Tensor  # the rows in the latest unbroken run of batches that lay mostly outside (least, most)
    lo: Tensor  # the domain that it led to. Any other was put there by someone else, and is left alone
    hi: Tensor


class Batch(NamedTuple):
    """One call's inputs over all ranks, in float64 on the CPU."""

    rows: Tensor
    least: Tensor
    most: Tensor
    lowest_median: Tensor  # of the ranks'
    highest_median: Tensor


def least_room(inputs: int) -> float:
    """For a learned input. The layer before is probably about as wide; `starts` says why that matters."""
    return math.sqrt(inputs) / 2


def observe(x: Tensor, values: Tensor, buffer: Tensor, centres: int, room: float, sharded: bool) -> bool:
    """Take in a training batch, and update the table and the evidence in place. Returns whether to go on watching.

    Args:
        room: 0 for data. For a learned input, which will drift, the least distance to leave on each side of it.
        sharded: whether FSDP manages the layer.
    """
    inputs, is_first, stored = x.shape[-1], not values[table.DOMAIN_CHOSEN], buffer.cpu().double().clone()
    seen = Evidence(*stored)
    if not (is_first or seen.calls[0]):
        return False
    grid = table.decode(values, inputs, centres)
    lo, hi = (bound.expand(inputs) for bound in grid.bounds())
    if is_first:
        stored.zero_(), seen.least.fill_(torch.inf), seen.most.fill_(-torch.inf)
    elif not torch.equal(torch.stack([lo, hi]).to(buffer.dtype), torch.stack([seen.lo, seen.hi]).to(buffer.dtype)):
        buffer.zero_()
        return False

    group = modes.data_parallel_group(sharded)
    if not (batch := _summary(x.detach().reshape(-1, inputs), room, group)).rows[0]:
        return True
    may_widen = seen.calls[0] < WIDENING_CALLS or (seen.rows[0] < WIDENING_ROWS and not room)
    seen.calls.add_(1), seen.rows.add_(batch.rows)
    seen.strays.add_(batch.rows).mul_((batch.lowest_median < seen.least) | (batch.highest_median > seen.most))
    if may_widen:
        seen.least.clamp_(max=batch.least), seen.most.clamp_(min=batch.most)
        new_lo, new_hi = _domain_for(seen)
        change = torch.maximum((new_lo - lo).abs(), (new_hi - hi).abs()) / (new_hi - new_lo)
        if is_first or change.max() > 0.5 / max(centres, 10):
            if change.any() and group is None:
                _warn_if_ranks_may_differ()
            lo, hi, grid = new_lo, new_hi, grid.on_range(new_lo, new_hi)
            table.check_resolution(grid, values.dtype)
            values.copy_(table.encode(grid, inputs, values.dtype))
    elif not room:
        _refuse_strays(seen, batch, lo, hi, centres)
        seen.least.clamp_(max=batch.least.maximum(lo)), seen.most.clamp_(min=batch.most.minimum(hi))

    watching = bool(may_widen or (not room and (seen.calls[0] < WATCHED_CALLS or seen.strays.any())))
    seen.lo.copy_(lo), seen.hi.copy_(hi)
    buffer.copy_(stored.to(buffer.dtype) if watching else torch.zeros_like(buffer))
    return watching


_settled: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # evidence that need not be fetched again


@torch.library.custom_op("pukan_triton::observed", mutates_args=())
def observed(x: Tensor, values: Tensor, buffer: Tensor, centres: int, room: float, sharded: bool) -> Tensor:
    """`observe` for compiled and transformed code. Returns a copy of the table, and the graph reads nothing else of
    it: so the update need not be declared, and no later one can reach what this call's backward pass reads."""
    is_due = buffer.untyped_storage() not in _settled and not modes.is_captured(x)
    if is_due and not observe(x, values, buffer, centres, room, sharded):
        _settled.add(buffer.untyped_storage())
    return values.clone()


@observed.register_fake
def _(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(values)


@observed.register_vmap
def _(info: Any, axes: tuple[int | None, ...], x: Tensor, values: Tensor, *rest: Any) -> tuple[Tensor, int | None]:
    x_axis, values_axis, buffer_axis, *_ = axes
    if x_axis is None or values_axis is not None or buffer_axis is not None:  # an ensemble keeps the grids that it has
        return values.clone(), values_axis
    return observed(x.movedim(x_axis, 0), values, *rest), None


def _summary(rows: Tensor, room: float, group: Any) -> Batch:
    rows = rows[rows.isfinite().all(1)].to(table.feature_dtype(rows.dtype))
    least, most = ranges.robust_range(rows)
    median = rows.median(0).values.cpu().double() if len(rows) else None
    fills_unit_domain = least.min() >= 0 and most.max() <= 1 and most.max() - least.min() > 0.5
    if room and len(rows) and not fills_unit_domain:
        spread, mean = (moment.cpu().double() for moment in torch.std_mean(rows, 0, correction=0))
        reach = (_SPREADS * spread.square().mean().sqrt()).clamp(min=room).maximum(3 * spread)
        least, most = mean - reach, mean + reach
    # The lower bounds are mirrored, so that one maximum over the ranks serves all.
    medians = (-least, most) if median is None else (-median, median)
    summary = torch.stack([torch.full_like(least, len(rows)), -least, most, *medians])
    count, least, most, lowest, highest = (
        summary if group is None else ranges.maximum_over_ranks(summary, rows.device, group)
    )
    return Batch(count, -least, most, -lowest, highest)


def _domain_for(seen: Evidence) -> tuple[Tensor, Tensor]:
    """The paper's (0, 1) for data inside it; for other data, each input's range."""
    inside, span = (seen.least >= 0) & (seen.most <= 1), seen.most - seen.least
    is_tiny = seen.rows[0] >= _ENOUGH_ROWS and 0 < span.max() < _TINY_SPAN
    unit = inside if inside.all() and not is_tiny else inside & (span > 0.5)
    lo, hi = ranges.widened_where_constant(seen.least, seen.most)
    return lo.masked_fill(unit, 0), hi.masked_fill(unit, 1)


def _refuse_strays(seen: Evidence, batch: Batch, lo: Tensor, hi: Tensor, centres: int) -> None:
    bend = (hi - lo) * min(0.1, 2 / centres)  # edges still bend this far out
    is_beyond = (batch.lowest_median < lo - bend) | (batch.highest_median > hi + bend)
    if columns := (is_beyond & (seen.strays >= _ENOUGH_ROWS)).nonzero().flatten().tolist():
        raise ValueError(
            f"Input columns {ranges.listed(columns)} have left the domain that the first training batches showed, such "
            f"as ({lo[columns[0]]:.4g}, {hi[columns[0]]:.4g}), and edges are flat out there. Before training, call "
            "fit_domain(x) on all the data or pass domain=(lo, hi); or shuffle the data. To predict, call eval() first."
        )


def _warn_if_ranks_may_differ() -> None:
    """Outside DDP and FSDP a collective could hang, since other ranks need not be running this layer."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            "A layer chose its domain from this rank's data alone. If other ranks train copies of it without DDP or "
            "FSDP, pass domain=(lo, hi), or call fit_domain(x) on every rank.",
            stacklevel=1,
        )
