"""The kernels' launches: their arguments, and how a sum is split to fill the chip.

A small step is mostly the host's time. So what follows from the layer is worked out once, as a `Site`, and what follows
from the rows too, as a `Launch`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...grid import GridTable
from ..protocol import Factors, Layer, Terms, Wanted, empty_gradients, plain_memory
from . import sums, tiles
from .variants import Constants, Problem, TooLarge, Variant, cdiv, variants

Launch = Callable[..., Any]  # takes x, s and the table, and then the kernel's own tensors, all in plain memory
Planner = Callable[[Problem, int, int], Launch]  # from the rows, and by how many sizes the tiles step down
Batch = tuple[int, torch.dtype, str]  # the rows, their dtype and the products' precision


class AllGradients(NamedTuple):
    """The two weights' come together, and are right once the split sums are added up."""

    x: Tensor | None
    weight: Tensor | None
    s: Tensor | None
    base_weight: Tensor | None
    split_sums: list[sums.Sum]


class Site:
    """A kernel for one kind of layer. It is hashed by identity, which is much quicker than by its problem."""

    def __init__(self, planner: Planner, problem: Problem) -> None:
        self.planner, self.problem = planner, problem

    def launch(self, batch: Batch, *tensors: Tensor | None) -> Any:
        """In the largest tiles that fit the card."""
        step, launch = _launches.get((self, batch), (0, None))
        while True:
            if launch is None:
                if len(_launches) >= 4096:
                    _launches.clear()
                rows, _, precision = batch
                problem = self.problem._replace(precision=precision, packs=rows >= tiles.PACK_FROM_ROWS)
                launch = self.planner(problem, rows, step)
                _launches[self, batch] = step, launch
            try:
                return launch(*tensors)
            except (TooLarge, triton.OutOfResources):
                if step == tiles.LAST_STEP:
                    raise
                step, launch = step + 1, None


_launches: dict[tuple[Site, Batch], tuple[int, Launch]] = {}  # each with its step


@functools.lru_cache(maxsize=4096)
def _site(planner: Planner, *fields: Any) -> Site:
    return Site(planner, Problem(*fields))


def fused_site(layer: Layer, terms: Terms, plain: bool, wanted: Wanted | None, factors: Factors | None = None) -> Site:
    """Of `gradients`, or of `forward` if `wanted` is None. With `factors`, x is a whole jet and serves as s too."""
    grid, weight, base, _ = layer
    of_layer = weight.shape, weight.dtype, weight.device, grid.basis, base is not None
    return _site(_gradients if wanted else _forward, *of_layer, terms, plain, wanted, factors)


def batch_of(x: Tensor, dtype: torch.dtype) -> Batch:
    """For products in that dtype."""
    return x.shape[-2], x.dtype, tiles.precision(dtype, tiles.card(x.device))


def _inputs(x: Tensor, s: Tensor | None, grid: GridTable, dtype: torch.dtype) -> tuple[Any, ...]:
    return batch_of(x, dtype), plain_memory(x), s if s is None else plain_memory(s), grid.values


def forward(x: Tensor, s: Tensor | None, layer: Layer, terms: Terms) -> Tensor:
    return fused_site(layer, terms, s is None, None).launch(*_inputs(x, s, layer.grid, layer.weight.dtype), *layer[1:])


def _forward(problem: Problem, rows: int, step: int) -> Launch:
    variant, pack = variants("forward", problem, step)
    (K,) = variant.constants
    programs = K.CHANNELS * cdiv(rows, K.BLOCK_B) * cdiv(K.O, K.BLOCK_O)
    parts, tiles_per_part = _split(cdiv(K.I, K.BLOCK_I), programs, problem.device, least=4)
    shape = (rows, K.O) if problem.plain else (K.CHANNELS, rows, K.O)

    def launch(x: Tensor, s: Any, table: Tensor, weight: Tensor, base: Any, bias: Any) -> Tensor:
        summands, y = y_sum = sums.split(weight.new_empty(*shape), parts)
        tensors = x, x if problem.factors else s, table, *_packed(pack, weight, base), bias, summands
        variant.run(programs * parts, tensors, (rows, tiles_per_part))
        if parts > 1:
            sums.add_up([y_sum])
        return y

    return launch


def gradients(x: Tensor, s: Tensor | None, v: Tensor, layer: Layer, terms: Terms, wanted: Wanted) -> AllGradients:
    grid, weight, base, _ = layer
    site = fused_site(layer, terms, s is None, wanted)
    return site.launch(*_inputs(x, s, grid, weight.dtype), plain_memory(v), weight, base)


def _gradients(problem: Problem, rows: int, step: int) -> Launch:
    variant, pack = variants("gradients", problem, step)
    for_x, for_weight = variant.constants
    x_programs = weight_programs = input_tiles_per_part = row_tiles_per_part = summand_count = 0
    if K := for_x:
        programs = cdiv(rows, K.BLOCK_B)
        parts, input_tiles_per_part = _split(cdiv(K.I, K.BLOCK_I), programs, problem.device, least=1)
        x_programs = programs * parts
    if K := for_weight:
        programs = K.CHANNELS * _tiles_of_weight(K)
        parts, row_tiles_per_part = _split(cdiv(rows, K.BLOCK_B), programs, problem.device, least=2)
        weight_programs, summand_count = programs * parts, K.CHANNELS * parts
    counts = rows, x_programs, input_tiles_per_part, row_tiles_per_part
    wanted: Any = problem.wanted

    def launch(x: Tensor, s: Any, table: Tensor, v: Tensor, weight: Tensor, base: Any) -> AllGradients:
        dx, dweight, ds = empty_gradients(x, weight, s, wanted)
        dbase = torch.empty_like(base) if wanted.weight and problem.branch else None
        if problem.factors:
            s, ds = x, dx
        weight_sum, base_sum = sums.split(dweight, summand_count), sums.split(dbase, summand_count)
        tensors = x, s, table, v, *_packed(pack, weight, base), dx, ds, weight_sum[0], base_sum[0]
        variant.run(x_programs + weight_programs, tensors, counts)
        return AllGradients(dx, dweight, ds, dbase, [weight_sum, base_sum])

    return launch


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    _stored_site(out, grid, terms, s is None, None).launch(*_inputs(x, s, grid, out.dtype), out)


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    dx, _, ds = empty_gradients(x, None, s, wanted)
    _stored_site(z, grid, terms, s is None, wanted).launch(*_inputs(x, s, grid, z.dtype), plain_memory(z), dx, ds)
    return dx, ds


def _stored_site(features: Tensor, grid: GridTable, terms: Terms, plain: bool, wanted: Wanted | None) -> Site:
    of_layer = (1, *features.shape[2:]), features.dtype, features.device, grid.basis, False
    return _site(_stored, *of_layer, terms, plain, wanted)


def _stored(problem: Problem, rows: int, step: int) -> Launch:
    """`expand` has programs for each channel, and `contract` loops over the channels."""
    variant, _ = variants("contract" if problem.wanted else "expand", problem, step)
    (K,) = variant.constants
    programs = (1 if problem.wanted else K.CHANNELS) * cdiv(rows, K.BLOCK_B) * cdiv(K.I, K.BLOCK_I)
    return lambda *tensors: variant.run(programs, tensors, (rows,))


def _packed(pack: Variant | None, weight: Tensor, base: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weight and the base weight as a kernel takes them. A packed weight holds both."""
    if pack is None:
        return weight, base
    (K,) = pack.constants
    packed = weight.new_empty(K.PACKED * (2 if K.PRECISION == "tf32x3" else 1))
    pack.run(_tiles_of_weight(K), (weight, base, packed), ())
    return packed, None


def _tiles_of_weight(K: Constants) -> int:
    return cdiv(K.O, K.BLOCK_O) * cdiv(K.I, K.BLOCK_I) * cdiv(K.G, K.SPAN)


def _split(steps: int, programs: int, device: torch.device, least: int) -> tuple[int, int]:
    """A sum's parts, and the steps in each, so that about two programs run on each processor."""
    each = max(least, cdiv(steps, max(1, 2 * tiles.card(device).processors // programs)))
    return cdiv(steps, each), each
