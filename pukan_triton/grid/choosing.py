"""Choosing a domain from the first training batches, for a layer that was given none.

Edges are flat outside the domain, so a wrong one would silently learn a constant. The first batch sets it. Later ones
revise it while little has been learned, and are then watched: at first every call, and later one now and then. Data
that still leave it get an error.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import modes
from . import ranges, table
from .evidence import Batch, Evidence
from .notes import Notes, notes_for, some_rows

REVISING_CALLS, REVISING_ROWS = 32, 500  # the domain may change until both are reached,
REPEATS = 4  # or until the first batch has come round this often, so that all the data have been seen
QUIET_CALLS = 64  # with nothing new, which end the watch
SPOT_CHECK_PAUSE = 60  # calls. The period is then prime, so each of a step's several calls gets its turn
_TRIAL_CALLS, _TRIALS_JUDGED_AT = 2, 16  # the first calls, which may not be training; and the call that tells
_STRETCHED = 0.4  # if the later calls span less of a column's range, the first ones have stretched it
_MOST_OUTSIDE = 0.25  # the share of a column that may lie where edges are flat
_CALLS_PER_LOOK, _ENOUGH_CHANGES = 17, 3  # of the weight, to tell that calls without gradients train it
_ENOUGH_ROWS = 16  # to tell a trend from chance
_TINY_SPAN = 0.05  # data in (0, 1) that span less would fall between two of the default centres


def observe(
    x: Tensor, values: Tensor, buffer: Tensor, centres: int, learned: bool, sharded: bool, weight_in_eval: Tensor | None
) -> float:
    """See a call with gradients, and update the table and the evidence in place.

    Returns the number of calls that may now pass unseen, which is infinite once the domain needs no more care.

    Args:
        learned: whether x comes from trained parameters.
        sharded: whether FSDP manages the layer.
        weight_in_eval: the layer's weight if it is in eval mode, where only its changes tell that it is being trained.
    """
    is_first, notes = not values[table.DOMAIN_CHOSEN], notes_for(buffer)
    pause = 0 if is_first else pause_for(buffer)
    if pause == math.inf or (modes.is_in_backward() and not is_first):  # activation checkpointing repeats a call
        return pause
    if (rows := notes.training_rows(x, weight_in_eval)) is None:
        return pause
    if pause:
        if not learned:
            _spot_check(some_rows(rows), values, buffer, centres)
        return pause
    group = dist.group.WORLD if sharded else None
    if wrapper := modes.running_ddp():  # see `ranks`
        all_are_here = notes.all_will_call and not (wrapper.find_unused_parameters or wrapper.static_graph)
        group, notes.all_will_call, notes.learned = wrapper.process_group, False, learned
        if not all_are_here:
            notes.deferred.append(some_rows(rows))
            return 0
    return take_in(rows, values, buffer, centres, learned, group)


def pause_for(buffer: Tensor) -> float:
    """For a domain that has been chosen."""
    calls, _, quiet_calls, _ = Evidence.counts(buffer)
    if calls:
        return 0
    return SPOT_CHECK_PAUSE if quiet_calls else math.inf


def take_in(x: Tensor, values: Tensor, buffer: Tensor, centres: int, learned: bool, group: Any) -> float:
    """A training batch, while the domain is being chosen or watched. Returns what `observe` does."""
    inputs, is_first = x.shape[-1], not values[table.DOMAIN_CHOSEN]
    seen = Evidence.blank(inputs) if is_first else Evidence.read(buffer)
    grid = table.decode(values, inputs, centres)
    domain = table.bounds(values, inputs)
    may_revise = seen.repeats < REPEATS and (seen.calls < REVISING_CALLS or (seen.rows < REVISING_ROWS and not learned))

    if not is_first and not _is_own(domain, seen, buffer):
        seen.quiet_calls, may_revise = seen.quiet_calls + 1, False  # someone else's table, which is left alone
    elif (batch := Batch.of(x, learned, group)).rows:
        seen.add(batch)
        if may_revise and not learned:
            _forget_trial_calls(seen, batch, notes_for(buffer))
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
    if not watching:
        seen.calls, seen.quiet_calls = 0, int(not learned)
    seen.write(buffer)
    return 0 if watching else pause_for(buffer)


def _forget_trial_calls(seen: Evidence, batch: Batch, notes: Notes) -> None:
    """People try a new model on made-up rows, so a column takes the range of the later calls if that is far smaller.

    Real rows come round again while the domain can still change, or else they are as rare as outliers.
    """
    if seen.calls == _TRIAL_CALLS:
        notes.after_trials = Evidence.blank(len(seen.strays))
    elif (later := notes.after_trials) is not None:
        later.add(batch)
        if seen.calls >= _TRIALS_JUDGED_AT:
            span, whole_span = (most - least for least, most in (later.range(), seen.range()))
            is_stretched = (span > 0) & (span < _STRETCHED * whole_span)
            seen.lowest = later.lowest.where(is_stretched, seen.lowest)
            seen.highest = later.highest.where(is_stretched, seen.highest)
            notes.after_trials = None


def stop_revising(values: Tensor, buffer: Tensor) -> None:
    """Keep the present domain, because something now depends on it, and watch that the training data stay in it."""
    seen = Evidence.blank(buffer.shape[1])
    seen.calls, seen.rows, seen.repeats = 1, 1, REPEATS
    seen.domain = table.bounds(values, buffer.shape[1])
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
    _refuse(batch.lies_outside(*_where_edges_bend(seen.domain, centres)) & (seen.strays >= _ENOUGH_ROWS))


def _spot_check(rows: Tensor, values: Tensor, buffer: Tensor, centres: int) -> None:
    """One odd batch must not end a long run, so it takes several checks to bring the share outside to its limit."""

    def own_limits() -> Tensor | None:
        domain = table.bounds(values, rows.shape[1])
        return _where_edges_bend(domain, centres).to(rows) if _is_own(domain, Evidence.read(buffer), buffer) else None

    if (notes := notes_for(buffer)).limits is None:
        notes.limits = own_limits()
    if notes.limits is None or not len(rows):
        return
    share = _share_outside(rows, notes.limits)
    notes.outside = outside = notes.outside + (share - notes.outside) * min(len(rows), 8) / 64
    if outside.max() > _MOST_OUTSIDE and own_limits() is not None:  # the table may have been overwritten since
        _refuse(torch.from_numpy(outside > _MOST_OUTSIDE))


def check_without_gradients(x: Tensor, values: Tensor, buffer: Tensor, centres: int, weight: Tensor) -> None:
    """Such calls choose nothing. But if the weight keeps changing, it is being trained or copied for another domain."""
    (notes := notes_for(buffer)).calls_without_gradients += 1
    if notes.calls_without_gradients % _CALLS_PER_LOOK or values[table.DOMAIN_CHOSEN]:
        return
    notes.weight_changes += notes.sees_change(weight)
    if notes.weight_changes < _ENOUGH_CHANGES or not len(rows := some_rows(x)):
        return
    limits = _where_edges_bend(table.bounds(values, x.shape[-1]), centres).to(rows)
    if columns := ranges.columns_where(torch.from_numpy(_share_outside(rows, limits) > _MOST_OUTSIDE)):
        raise ValueError(
            f"This layer's weights keep changing, but it has no domain, and input columns {columns} lie outside "
            "(0, 1), where its edges are flat. If it follows another model, as a target network does, copy that "
            "model's buffers along with its parameters. To train without gradients, call fit_domain(x) first."
        )


def _share_outside(rows: Tensor, limits: Tensor) -> np.ndarray:
    return ((rows < limits[0]) | (rows > limits[1])).cpu().numpy().mean(0)


def _is_own(domain: Tensor, seen: Evidence, buffer: Tensor) -> bool:
    """Whether the table still holds the domain that this evidence led to."""
    return torch.equal(domain.to(buffer.dtype), seen.domain.to(buffer.dtype))


def _where_edges_bend(domain: Tensor, centres: int) -> Tensor:
    lo, hi = domain
    bend = (hi - lo) * min(0.1, 2 / centres)
    return torch.stack([lo - bend, hi + bend])


def _refuse(has_left: Tensor) -> None:
    if columns := ranges.columns_where(has_left):
        raise ValueError(
            f"Input columns {columns} have left the domain that the first batches showed, and edges are flat out "
            "there. Before training, call fit_domain(x) on all the data or pass domain=(lo, hi); or shuffle the data. "
            "To go on from here, refine(num_centers, x) widens the domain and keeps the function. To predict, call "
            "eval() first."
        )


def _warn_if_ranks_may_differ() -> None:
    """Unless other ranks are known to be making this call too, a collective could hang."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            "A layer chose its domain from this rank's data alone. If other ranks train copies of it, pass "
            "domain=(lo, hi), or call fit_domain(x) on every rank.",
            stacklevel=1,
        )


@torch.library.custom_op("pukan_triton::observed", mutates_args=())
def observed(
    x: Tensor, values: Tensor, buffer: Tensor, centres: int, learned: bool, sharded: bool, weight_in_eval: Tensor | None
) -> Tensor:
    """`observe` for compiled and transformed code. Returns a copy of the table, and the graph reads nothing else of
    it: so the update need not be declared, and no later one can reach what this call's backward pass reads."""
    if (notes := notes_for(buffer)).pause:
        notes.pause -= 1
    elif not modes.is_captured(x):
        notes.pause = observe(x, values, buffer, centres, learned, sharded, weight_in_eval)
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
