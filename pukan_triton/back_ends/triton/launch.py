"""The kernels' launches: their arguments, and how a sum is split to fill the chip.

A small step is mostly the host's time, so all that follows from a call's shapes is worked out once, as a `Launch`.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ...grid import GridTable
from ..protocol import Gradients, Layer, Terms, Wanted, empty_gradients, output_shape, plain_memory
from . import sums, tiles
from .variants import Constants, Problem, TooLarge, Variant, cdiv, variants

Launch = Callable[..., Any]  # takes x, s and the table, and then the kernel's own tensors
Planner = Callable[[Problem, int, int], Launch]  # from the rows, and by how many sizes the tiles step down

_launches: dict[tuple[Any, ...], tuple[int, Launch]] = {}  # each with its step


def forward(x: Tensor, s: Tensor | None, layer: Layer, terms: Terms) -> Tensor:
    grid, weight, base, bias = layer
    y = weight.new_empty(*output_shape(x, weight, s, terms))
    call = weight.shape, weight.dtype, terms, base is not None, None
    _launch(_forward, call, x, s, grid, weight, base, bias, y)
    return y


def _forward(problem: Problem, rows: int, step: int) -> Launch:
    variant, pack = variants("forward", problem, step)
    (K,) = variant.constants
    programs = K.CHANNELS * cdiv(rows, K.BLOCK_B) * cdiv(K.O, K.BLOCK_O)
    parts, tiles_per_part = _split(cdiv(K.I, K.BLOCK_I), programs, problem.device, least=4)

    def launch(x: Tensor, s: Any, table: Tensor, weight: Tensor, base: Any, bias: Any, y: Tensor) -> None:
        summands, _ = y_sum = sums.split(y, parts)
        tensors = x, s, table, *_packed(pack, weight, base), bias, summands
        variant.run(programs * parts, tensors, (rows, tiles_per_part))
        if parts > 1:
            sums.add_up([y_sum])

    return launch


def gradients(
    x: Tensor, s: Tensor | None, v: Tensor, layer: Layer, terms: Terms, wanted: Wanted
) -> tuple[Gradients, Tensor | None, list[sums.Sum]]:
    """The gradients and the base weight's. The two weights' come together, and are right once the sums are added."""
    grid, weight, base, _ = layer
    results = empty_gradients(x, weight, s, wanted)
    dbase = torch.empty_like(base) if wanted.weight and base is not None else None
    call = weight.shape, weight.dtype, terms, base is not None, wanted
    return results, dbase, _launch(_gradients, call, x, s, grid, plain_memory(v), weight, base, *results, dbase)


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

    def launch(x: Tensor, s: Any, table: Tensor, v: Tensor, weight: Tensor, base: Any, *results: Any) -> list[sums.Sum]:
        dx, dweight, ds, dbase = results
        weight_sum, base_sum = sums.split(dweight, summand_count), sums.split(dbase, summand_count)
        tensors = x, s, table, v, *_packed(pack, weight, base), dx, ds, weight_sum[0], base_sum[0]
        variant.run(x_programs + weight_programs, tensors, counts)
        return [weight_sum, base_sum]

    return launch


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    _launch(_stored, ((1, *out.shape[2:]), out.dtype, terms, False, None), x, s, grid, out)


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    dx, _, ds = empty_gradients(x, None, s, wanted)
    _launch(_stored, ((1, *z.shape[2:]), z.dtype, terms, False, wanted), x, s, grid, plain_memory(z), dx, ds)
    return dx, ds


def _stored(problem: Problem, rows: int, step: int) -> Launch:
    """`expand` has programs for each channel, and `contract` loops over the channels."""
    variant, _ = variants("contract" if problem.wanted else "expand", problem, step)
    (K,) = variant.constants
    programs = (1 if problem.wanted else K.CHANNELS) * cdiv(rows, K.BLOCK_B) * cdiv(K.I, K.BLOCK_I)
    return lambda *tensors: variant.run(programs, tensors, (rows,))


def _launch(planner: Planner, call: tuple[Any, ...], x: Tensor, s: Any, grid: GridTable, *own: Any) -> Any:
    """Launch in the largest tiles that fit the card. `call` holds the first fields of a `Problem`."""
    device, rows, dtype = x.device, x.shape[0], call[1]
    fields = *call, device, tiles.precision(dtype, tiles.card(device)), grid.basis, s is None
    key, tensors = (planner, rows, x.dtype, fields), (plain_memory(x), s if s is None else plain_memory(s), grid.values)
    step, launch = _launches.get(key, (0, None))
    while True:
        if launch is None:
            if len(_launches) >= 4096:
                _launches.clear()
            launch = planner(Problem._make((*fields, rows >= tiles.PACK_FROM_ROWS)), rows, step)
            _launches[key] = step, launch
        try:
            return launch(*tensors, *own)
        except (TooLarge, triton.OutOfResources):
            if step == tiles.LAST_STEP:
                raise
            step, launch = step + 1, None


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
