"""A module that holds a grid in a buffer, beside the `weight` that goes with it."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import modes
from ..bases import BASES
from . import choosing, evidence, format1, loading, table
from .settings import Grid, Pairs
from .table import GridTable, feature_dtype

_SAMPLED = 256


class GridModule(nn.Module):
    """`grid_table` is the truth: whatever copies, averages or swaps the buffer changes the function with it."""

    weight: Tensor  # (out, in, centres)
    grid_table: Tensor
    grid_evidence: Tensor  # see `choosing`. Checkpoints leave it out, since a loaded domain never changes by itself
    first_weights: Tensor  # a sample, or zeros once others were loaded. A buffer, to be cast and broadcast as they are
    in_features: int
    _last_call: table.Examined | None = None
    _was_meta = False  # when the grid was last set or loaded
    _watching: bool  # False once the domain is known to need no more care
    _pause: float = 0  # until then, the calls that may pass between two that are seen
    _verified: bool  # whether the buffer was read and checked since it was last written, moved or cast

    def basis_input(self, x: Tensor) -> Tensor:
        """What the basis receives for the input x. A converted layer may put a LayerNorm here."""
        return x

    def set_grid(self, grid: Grid, domain_chosen: bool = True) -> None:
        """Take a new grid, whose domain is left open unless `domain_chosen`. The buffer is written in place, so that a
        captured CUDA graph and every holder of the tensor see it."""
        self.grid_table.copy_(table.encode(grid, self.in_features, self.grid_table.dtype, domain_chosen))
        self._remember(grid, domain_chosen, self.grid_table)

    def replace_grid(self, grid: Grid, weight: Tensor) -> None:
        """Take a new grid and the weight that goes with it. The `Parameter` object stays the same."""
        self.set_grid(grid)
        self.weight.grad = None
        # Autograd remembers a leaf's shape while an old graph is alive, and forgets it only on a change of dtype.
        self.weight.data = weight.new_empty(0, dtype=torch.complex64)
        self.weight.data = weight

    def keep_domain(self, x: Tensor | None = None) -> None:
        """Stop choosing the domain, after a last look at x. Training data that then leave it get an error."""
        if self._can_observe(x):
            self._observed(x.detach(), self.grid_table, None)
        else:
            self.grid_table.copy_(table.encode(self.grid, self.in_features, self.grid_table.dtype))
        choosing.stop_revising(self.grid_table, self.grid_evidence)
        self._set_pause(0)

    def table_for_call(self, x: Tensor | None = None) -> GridTable:
        """The buffer as back ends take it. In training, the basis's input x has a say in a domain that was left open.

        Once the domain is settled, only a spot check and the first call after a move or a load wait for a device.
        """
        values: Any = self._buffers["grid_table"]
        if not torch.compiler.is_dynamo_compiling() and (last := self._last_call) and last.still_holds(values):
            return last.table
        return self._examined_table(values, x)

    def _examined_table(self, values: Tensor, x: Tensor | None) -> GridTable:
        table.check_shape(values, self.in_features)
        if modes.can_wait_for(values) and not self._verified:
            table.check_resolution(grid := self.grid, values.dtype)
            if self._was_meta:  # a loader has put tensors in place, and left those that no checkpoint holds unwritten
                self.first_weights = torch.zeros_like(self.first_weights, device=values.device)
                self._remember(grid, self.domain_chosen, values)
            self._verified = True
        usable = table.usable(values, feature_dtype(values.dtype))
        if modes.is_on_host(usable):
            header = table.header(usable)
            self._basis = header.basis.name
            if not header.domain_chosen:
                self._set_pause(0)
        # Before torch 2.13, DDP's rewrite of a buffer spoils a compiled graph that saved it, unless that is a copy.
        wants_copy = torch.compiler.is_dynamo_compiling() and dist.is_available() and dist.is_initialized()
        result = plain = GridTable(usable, BASES[self._basis], self.num_centers)
        if (wants_copy or self._watching) and self._may_be_training() and self._can_observe(x):
            copy = self._observed(x, values, None if self.training else self.weight.detach())
            result = GridTable(table.usable(copy, usable.dtype), plain.basis, plain.num_centers)
        elif self._watching and modes.can_wait_for(values) and self._can_observe(x) and modes.has_values(x):
            weight = self._parameters.get("weight")  # absent if parametrized, and then it may change by itself
            if weight is not None:
                choosing.check_without_gradients(x, values, self.grid_evidence, self.num_centers, weight.detach())
        if modes.can_wait_for(values) and usable is values:
            pause = self._pause if self._watching else math.inf  # older pickles have no pause
            self._last_call = table.Examined(plain, pause) if pause else None
        return result

    def _may_be_training(self) -> bool:
        return torch.is_grad_enabled() and (self.training or self.weight.requires_grad)

    def _is_choosing(self) -> bool:
        """Whether every training call still counts. Ranks agree on this, since their buffers do."""
        if not self._watching or self._pause or not modes.can_wait_for(self.grid_table):
            return False
        if self.domain_chosen:
            self._set_pause(choosing.pause_for(self.grid_evidence))
        return not self._pause

    def _set_pause(self, pause: float) -> None:
        self._watching, self._pause, self._last_call = pause < math.inf, pause, None

    def _can_observe(self, x: Any) -> TypeGuard[Tensor]:
        """An input that the call is about to refuse is left to it."""
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.is_meta or modes.is_exported():
            return False
        fits = x.shape[-1:] == (self.in_features,) and x.device == self.grid_table.device
        return fits and x.is_floating_point() and feature_dtype(x.dtype) == feature_dtype(self.weight.dtype)

    def _observed(self, x: Tensor, values: Tensor, weight_in_eval: Tensor | None) -> Tensor:
        """A copy of the table after it has seen x, which a later change of domain cannot reach."""
        state = (values.detach(), self.grid_evidence, self.num_centers, modes.is_learned(x), modes.is_sharded(self))
        if not modes.can_wait_for(x):
            return choosing.observed(x.detach(), *state, weight_in_eval)
        self._set_pause(choosing.observe(x, *state, weight_in_eval))
        return values.clone()

    @property
    def grid(self) -> Grid:
        """The buffer's settings. Reading them waits for the device."""
        if not modes.has_values(self.grid_table):
            return self._starting_grid
        grid = table.decode(self.grid_table, self.in_features, self.num_centers)
        self._basis, self._last_call = grid.basis, None
        return grid

    @property
    def domain_chosen(self) -> bool:
        """False while a layer that was given no domain has seen no training batch."""
        return bool(self.grid_table[table.DOMAIN_CHOSEN]) if modes.has_values(self.grid_table) else self._starts_chosen

    @property
    def is_untrained(self) -> bool:
        """Whether a new domain would lose nothing."""
        if not self.domain_chosen or self.weight.is_meta:
            return True
        return modes.has_values(self.weight) and torch.equal(self.first_weights, self._sample_of_weight())

    @property
    def num_centers(self) -> int:
        """G, the number of centres on each edge."""
        return self._starting_grid.num_centers

    @property
    def basis(self) -> str:
        """The name of the bumps' profile."""
        return self.grid.basis

    @property
    def scale(self) -> float:
        """The bumps' width, in grid spacings."""
        return self.grid.scale

    @property
    def eps(self) -> float:
        """The paper's shape parameter: the scale as a share of the domain."""
        return self.scale / (self.num_centers - 1)

    @property
    def domain(self) -> tuple[float, float] | Pairs:
        """(lo, hi) if all inputs share it, and otherwise one such pair for each input."""
        pairs = self.grid.domain
        return pairs[0] if len(pairs) == 1 else pairs

    @property
    def normalize(self) -> bool:
        """Whether the bumps are divided by their sum."""
        return self.grid.normalize

    @property
    def guard(self) -> float:
        """What is added to that sum."""
        return self.grid.guard

    def _sample_of_weight(self) -> Tensor:
        places = torch.arange(_SAMPLED, device=self.weight.device) * (self.weight.numel() - 1) // (_SAMPLED - 1)
        return self.weight.detach().take(places)

    def _register_grid(self, grid: Grid, domain_chosen: bool, like: Tensor) -> None:
        values = table.encode(grid, self.in_features, like.dtype, domain_chosen)
        self.register_buffer("grid_table", values.to(like.device))
        self.register_buffer("first_weights", like.new_zeros(_SAMPLED), persistent=False)
        self._remember(grid, domain_chosen, self.grid_table)

    @torch.inference_mode(False)
    def _remember(self, grid: Grid, domain_chosen: bool, values: Tensor) -> None:
        """Keep what was last given, fitted or loaded, for `reset_parameters`, and forget what earlier calls saw."""
        self._starting_grid, self._starts_chosen, self._basis, self._verified = grid, domain_chosen, grid.basis, False
        self._was_meta = values.is_meta
        self._set_pause(math.inf if domain_chosen else 0)
        self.register_buffer("grid_evidence", values.new_zeros(evidence.ROWS, self.in_features), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves and casts. The table follows the device and float64, and is never rounded to a half type."""
        before = self.grid_table = table.usable(self.grid_table, feature_dtype(self.grid_table.dtype))
        seen = self.grid_evidence
        super()._apply(fn, recurse)
        if self.grid_table.itemsize < 4:
            self.grid_table = before.to(self.grid_table.device, torch.float32)
            self.grid_evidence = seen.to(self.grid_table)
        if before.is_meta:  # `to_empty`
            self.set_grid(self._starting_grid, self._starts_chosen)
        self._verified, self._last_call = False, None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_call": None}  # it holds an address

    def __setstate__(self, state: dict[str, Any]) -> None:
        format1_grid = state.pop("grid", None)
        super().__setstate__(state)
        if format1_grid is not None:
            self._register_grid(format1_grid, True, self.weight)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        options, *_, errors = args
        try:
            format1.migrate_state_dict(state_dict, prefix)
            self._prepare_to_load(state_dict, prefix, options.get("assign_to_params_buffers", False))
        except ValueError as error:
            errors.append(f"{prefix}grid_table: {error}")
            for key in [key for key in state_dict if key.startswith(prefix)]:
                del state_dict[key]  # torch's own copy, from which our children would load next
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _prepare_to_load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        weight, key = loading.saved_weight(state_dict, prefix, self.state_dict()), prefix + "grid_table"
        if weight is None or not modes.has_values(state_dict[key]):
            return
        saved, like = table.unrounded(state_dict[key], self.in_features), weight if assign else self.first_weights
        grid = table.decode(saved, self.in_features, self.num_centers)
        table.entries_of(grid, self.in_features, like.dtype)  # raises if the domain does not fit that dtype
        state_dict[key] = table.usable(saved, feature_dtype(like.dtype)).to(like.device)
        self.first_weights = self.first_weights.new_zeros(_SAMPLED, dtype=like.dtype, device=like.device)
        self._remember(grid, bool(saved[table.DOMAIN_CHOSEN]), state_dict[key])
