"""Each kernel's launch: its arguments, its tile, and how its sum is split to fill the chip."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...bases import Basis, Knotted
from ...bases.knotted import Bumps
from ...grid import GridTable
from ..protocol import Terms, Wanted, channel_count, empty_gradients, highest_order, plain_memory
from . import kernels, knotted, profiles, tiles


class Constants(NamedTuple):
    """What a kernel is compiled for. Kernels know it as `K`."""

    I: int
    O: int
    G: int
    STRIDE_O: int  # of the weight; or of the stored features, with rows for outputs
    STRIDE_I: int
    STRIDE_G: int
    CONSTANTS: tuple[float, ...]
    CHANNELS: int
    TERM_INDICES: tuple[int, ...]  # see terms.py
    TERM_ORDERS: tuple[int, ...]
    ORDER: int
    PRECISION: str
    IS_PTX: bool
    BLOCK_B: int
    BLOCK_I: int
    BLOCK_O: int
    BLOCK_G: int
    GROUPS: int
    SLOT: int = 0  # these two are for a grid
    WINDOW: tuple[float, ...] = ()
    KNOTS: int = 0  # and the rest for a knotted basis; this is the length of a row
    IS_BUMP: bool = False
    DEGREE: int = 0
    FORGIVING: bool = False
    NORMALIZE: bool = False
    GUARD: float = 1.0


class Problem(NamedTuple):
    """What the choice of a compiled kernel depends on. The shape, strides and itemsize are the weight's."""

    kernel: str
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]
    itemsize: int
    products: str
    basis: Basis | Knotted
    terms: Terms
    plain: bool


class Variant(NamedTuple):
    constants: Constants
    options: dict[str, Any]  # the keywords of its launch
    compiled: dict[tuple[Any, ...], Any]  # by what Triton specialises on in the arguments


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    def launch(K: Constants, run: Callable[..., None]) -> None:
        programs = K.CHANNELS * _cdiv(len(x), K.BLOCK_B) * _cdiv(K.O, K.BLOCK_O)
        parts, tiles_per_part = _split(_cdiv(K.I, K.BLOCK_I), programs, x.device, least=4)
        summands = _summands(out, parts)
        run(programs * parts, weight, summands, tiles_per_part)
        _add_up(summands, out)

    _launch("forward", launch, x, s, grid, terms, weight)


def input_grad(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, *dx_and_ds: Tensor | None
) -> None:
    def launch(K: Constants, run: Callable[..., None]) -> None:
        run(_tiles_of_x(x, K), weight, v, *dx_and_ds)

    _launch("input_grad", launch, x, s, grid, terms, weight, for_x=dx_and_ds[0] is not None)


def weight_grad(x: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, out: Tensor) -> None:
    def launch(K: Constants, run: Callable[..., None]) -> None:
        programs = K.CHANNELS * math.prod(map(_cdiv, out.shape, (K.BLOCK_O, K.BLOCK_I, K.GROUPS * K.BLOCK_G)))
        parts, tiles_per_part = _split(_cdiv(len(x), K.BLOCK_B), programs, x.device, least=2)
        summands = _summands(out, parts * K.CHANNELS)
        run(programs * parts, v, summands, tiles_per_part)
        _add_up(summands, out)

    _launch("weight_grad", launch, x, s, grid, terms, out)


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    _launch("expand", lambda K, run: run(K.CHANNELS * _tiles_of_x(x, K), out), x, s, grid, terms, out[0, :1])


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    (dx, _, ds), z = empty_gradients(x, None, s, wanted), z.resolve_neg() if z.mT.is_contiguous() else plain_memory(z)
    _launch("contract", lambda K, run: run(_tiles_of_x(x, K), z, dx, ds), x, s, grid, terms, z[0, :1], wanted.x)
    return dx, ds


def _launch(
    name: str,
    launch: Callable[[Constants, Callable[..., None]], None],
    x: Tensor,
    s: Tensor | None,
    grid: GridTable,
    terms: Terms,
    like: Tensor,
    for_x: bool = False,
) -> None:
    """Call `launch` with the first variant that fits the card. `like` has the weight's shape, layout and dtype."""
    shared = plain_memory(x), None if s is None else plain_memory(s), grid.values, len(x)
    products = tiles.precision(like.dtype, tiles.card(x.device))
    problem = Problem(name, x.device, like.shape, like.stride(), like.itemsize, products, grid.basis, terms, s is None)
    candidates = variants(problem, highest_order(terms, for_x))
    with torch.cuda.device(x.device.index if x.is_cuda else -1):  # Triton launches on the current device
        for variant in tuple(candidates):
            try:
                return launch(variant.constants, functools.partial(_run, name, variant, shared))
            except triton.OutOfResources:
                if variant is candidates[-1]:
                    raise
                candidates[:] = [other for other in candidates if other is not variant]


def _run(name: str, variant: Variant, shared: tuple[Any, ...], programs: int, *own: Any) -> None:
    """Triton's own dispatch takes longer than the launch, so only the first call of each kind goes through it."""
    arguments = (*shared, *own)
    kind = tuple(map(_specialisation, arguments))
    if kernel := variant.compiled.get(kind):
        kernel[programs, 1, 1](*arguments, variant.options["PROFILE"], variant.options["K"])
        return
    kernel = getattr(kernels, name)[(programs,)](*arguments, **variant.options)
    if variant.constants.IS_PTX:  # for AMD, Triton also specialises on the tensors' sizes
        variant.compiled[kind] = kernel


def _specialisation(argument: Tensor | int | None) -> Any:
    """A tensor's dtype and alignment, or whether a count needs 64 bits."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return None if argument is None else argument >= 2**31


@functools.lru_cache(maxsize=1024)
def variants(problem: Problem, order: int) -> list[Variant]:
    """One for each tile, in order of preference. `_launch` strikes out those that prove too large for the device."""
    name, device, shape, strides, itemsize, products, basis, terms, plain = problem
    if (profile := getattr(profiles, basis.family, getattr(knotted, basis.family, None))) is None:
        raise NotImplementedError(f"the {basis.name} basis needs a function {basis.family!r} in triton/profiles.py")
    outputs, inputs, centres = shape
    by_channel = [[(t, n) for t, (c, n) in enumerate(terms) if c == channel] for channel in range(channel_count(terms))]
    indices, orders = zip(*itertools.chain(*itertools.zip_longest(*by_channel, fillvalue=(-1, -1))), strict=True)

    def variant(tile: tiles.Tile) -> Variant:
        constants = Constants(
            I=inputs,
            O=outputs,
            G=centres,
            STRIDE_O=strides[0] if outputs > 1 else inputs * centres,  # torch gives an axis of one any stride
            STRIDE_I=strides[1],
            STRIDE_G=strides[2],
            CONSTANTS=basis.constants,
            CHANNELS=len(by_channel),
            TERM_INDICES=indices,
            TERM_ORDERS=orders,
            ORDER=order,
            PRECISION=products,
            IS_PTX=tiles.card(device).is_ptx,
            BLOCK_B=tile.rows,
            BLOCK_I=tile.inputs,
            BLOCK_O=tile.outputs,
            BLOCK_G=tile.centres,
            GROUPS=tile.groups,
            **_basis_constants(basis, centres, order),
        )
        # Triton 3.6 compiles a field as a constant only if it is wrapped, and its interpreter needs plain values.
        K = constants if triton.knobs.runtime.interpret else Constants._make(map(tl.constexpr, constants))
        options = {
            "PROFILE": profile,
            "K": K,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "enable_fp_fusion": True,
        }
        return Variant(constants, options, {})

    # A knotted basis holds as many values for each input as derivatives do.
    is_small = plain and isinstance(basis, Basis)
    return [variant(tile) for tile in tiles.choices(name, shape, itemsize, products, is_small)]


def _basis_constants(basis: Basis | Knotted, centres: int, order: int) -> dict[str, Any]:
    if isinstance(basis, Basis):
        return {"SLOT": basis.slot, "WINDOW": tuple(basis.window(torch.float32, order))}
    return {
        "KNOTS": basis.row_length(centres),
        "IS_BUMP": isinstance(basis, Bumps),
        "DEGREE": basis.degree,
        "FORGIVING": basis.forgiving,
        "NORMALIZE": basis.normalize,
        "GUARD": basis.guard if basis.normalize else 1.0,
    }


def _tiles_of_x(x: Tensor, K: Constants) -> int:
    return _cdiv(len(x), K.BLOCK_B) * _cdiv(K.I, K.BLOCK_I)


def _split(steps: int, programs: int, device: torch.device, least: int) -> tuple[int, int]:
    """A sum's parts, and the steps in each, so that about four programs run on each processor."""
    each = max(least, _cdiv(steps, max(1, 4 * tiles.card(device).processors // programs)))
    return _cdiv(steps, each), each


def _summands(out: Tensor, count: int) -> Tensor:
    return out if count == 1 else out.new_empty((count, *out.shape), dtype=torch.float32)


def _add_up(summands: Tensor, out: Tensor) -> None:
    """In a fixed order, so that results are deterministic, as they would not be with atomic adds."""
    if summands is out:
        return
    if out.dtype == torch.float32:
        torch.sum(summands, 0, out=out)
    else:
        out.copy_(summands.sum(0))


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
