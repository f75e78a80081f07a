"""Choosing a domain from the first training batches, for a layer that was given none.

Edges are flat outside the domain, so a wrong one would silently learn a constant. The first batch sets it. Later ones
revise it while little has been learned, and are then watched a while longer: data that still leave it get an error.
"""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import modes
from . import ranges, table
from .evidence import Batch, Evidence

REVISING_CALLS, REVISING_ROWS = 32, 500  # the domain may change until both are reached,
REPEATS = 4  # or until the first batch has come round this often, so that all the data have been seen
QUIET_CALLS = 64  # with nothing new, which end the watch
_ENOUGH_ROWS = 16  # to tell a trend from chance
_TINY_SPAN = 0.05  # data in (0, 1) that span less would fall between two of the default centres


def observe(x: Tensor, values: Tensor, buffer: Tensor, centres: int, learned: bool, sharded: bool) -> bool:
    """Take in a training batch, and update the table and the evidence in place. Returns whether to go on watching.

    Args:
        learned: whether x comes from trained parameters.
        sharded: whether FSDP manages the layer.
    """
    inputs, is_first = x.shape[-1], not values[table.DOMAIN_CHOSEN]
    seen = Evidence.blank(inputs) if is_first else Evidence.read(buffer)
    if not (is_first or seen.calls):
        return False
    if not is_first and modes.is_in_backward():  # activation checkpointing repeats a call
        return True
    grid = table.decode(values, inputs, centres)
    domain, group = torch.stack(grid.bounds()).expand(2, inputs), modes.data_parallel_group(sharded)
    may_revise = seen.repeats < REPEATS and (seen.calls < REVISING_CALLS or (seen.rows < REVISING_ROWS and not learned))

    if not is_first and not torch.equal(domain.to(buffer.dtype), seen.domain.to(buffer.dtype)):
        seen.quiet_calls, may_revise = seen.quiet_calls + 1, False  # someone else's table, which is left alone
    elif (batch := Batch.of(x, learned, group)).rows:
        seen.add(batch)
        seen.domain = _domain_for(seen) if may_revise else domain
        change = (seen.domain - domain).abs() / seen.domain.diff(dim=0)
        if is_first or change.max() > 0.5 / max(centres, 10):
            if change.any() and group is None:
                _warn_if_ranks_may_differ()
            table.check_resolution(grid := grid.on_range(*seen.domain), values.dtype)
            values.copy_(table.encode(grid, inputs, values.dtype))
        else:
            seen.domain = domain
        if not (may_revise or learned):
            _refuse_strays(seen, batch, centres)

    watching = may_revise or not (learned or seen.quiet_calls >= QUIET_CALLS)
    if watching:
        seen.write(buffer)
    else:
        buffer.zero_()
    return watching


def stop_revising(values: Tensor, buffer: Tensor, centres: int) -> None:
    """Keep the present domain, because something now depends on it, and watch that the training data stay in it."""
    seen = Evidence.blank(buffer.shape[1])
    seen.calls, seen.rows, seen.repeats = 1, 1, REPEATS
    seen.domain = torch.stack(table.decode(values, buffer.shape[1], centres).bounds()).expand_as(seen.domain)
    seen.lowest[:], seen.highest[:] = seen.domain
    seen.write(buffer)


def _domain_for(seen: Evidence) -> Tensor:
    """The paper's (0, 1) for data inside it; for other data, each input's range."""
    least, most = seen.range()
    inside, span = (least >= 0) & (most <= 1), most - least
    is_sorted = seen.strays.max() > seen.rows / 2  # so far, every batch has brought new values
    is_tiny = 0 < span.max() < _TINY_SPAN and seen.rows >= _ENOUGH_ROWS and not is_sorted
    is_unit = inside if inside.all() and not is_tiny else inside & (span > 0.5)
    lo, hi = ranges.widened_where_constant(least, most)
    return torch.stack([lo.masked_fill(is_unit, 0), hi.masked_fill(is_unit, 1)])


def _refuse_strays(seen: Evidence, batch: Batch, centres: int) -> None:
    lo, hi = seen.domain
    seen.lowest, seen.highest = seen.lowest.clamp(min=lo), seen.highest.clamp(max=hi)  # what is beyond stays a stray
    bend = (hi - lo) * min(0.1, 2 / centres)  # edges still bend this far out
    if columns := ranges.columns_where(batch.lies_outside(lo - bend, hi + bend) & (seen.strays >= _ENOUGH_ROWS)):
        raise ValueError(
            f"Input columns {columns} have left the domain that the first batches showed, and edges are flat out "
            "there. Before training, call fit_domain(x) on all the data or pass domain=(lo, hi); or shuffle the data. "
            "To predict, call eval() first."
        )


def _warn_if_ranks_may_differ() -> None:
    """Unless other ranks are known to be making this call too, a collective could hang."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            "A layer chose its domain from this rank's data alone. If other ranks train copies of it, pass "
            "domain=(lo, hi), or call fit_domain(x) on every rank.",
            stacklevel=1,
        )


_settled: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # evidence that need not be fetched again


@torch.library.custom_op("pukan_triton::observed", mutates_args=())
def observed(x: Tensor, values: Tensor, buffer: Tensor, centres: int, learned: bool, sharded: bool) -> Tensor:
    """`observe` for compiled and transformed code. Returns a copy of the table, and the graph reads nothing else of
    it: so the update need not be declared, and no later one can reach what this call's backward pass reads."""
    is_due = buffer.untyped_storage() not in _settled and not modes.is_captured(x)
    if is_due and not observe(x, values, buffer, centres, learned, sharded):
        _settled.add(buffer.untyped_storage())
    return values.clone()


@observed.register_fake
def _(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(values)


@observed.register_vmap
def _(info: Any, axes: tuple[int | None, ...], x: Tensor, values: Tensor, buffer: Tensor, *rest: Any) -> Any:
    x_axis, values_axis, buffer_axis = axes[:3]
    x = x.expand(info.batch_size, *x.shape) if x_axis is None else x.movedim(x_axis, 0)
    if values_axis is None:
        return observed(x, values, buffer, *rest), None
    if buffer_axis is None:  # an ensemble whose evidence was not stacked with its tables
        return values.clone(), values_axis
    members = zip(x, values.unbind(values_axis), buffer.unbind(buffer_axis), strict=True)
    return torch.stack([observed(*member, *rest) for member in members]), 0
