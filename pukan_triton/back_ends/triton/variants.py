"""What a kernel is compiled for."""

import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...bases import Basis, Knotted
from ...bases.gaussian import Gaussian
from ...bases.knotted import Bumps
from ..protocol import Factors, Terms, Wanted, channel_count, highest_order
from . import kernels, knotted, profiles, tiles
from .launcher import Launcher

LONGEST_RUN = 10  # of the Gaussian's recurrence, whose rounding errors grow along it


class Constants(NamedTuple):
    """Kernels know this as `K`."""

    I: int
    O: int
    G: int
    CONSTANTS: tuple[float, ...]
    CHANNELS: int
    TERM_INDICES: tuple[int, ...]  # see terms.py
    TERM_ORDERS: tuple[int, ...]
    TERM_POWERS: tuple[int, ...]
    IS_JET: bool
    ORDER: int
    PRECISION: str
    IS_PTX: bool
    IS_HOPPER: bool
    BLOCK_B: int
    BLOCK_I: int
    BLOCK_O: int
    STAGES: int
    GIVES_DX: bool  # of `weight_grad`
    SPAN: int  # see spans.py
    RUN: int  # the centres in one run of the Gaussian's recurrence; 0 where it is not used
    CUTS: tuple[int, ...]  # see weights.py, for these six
    BRANCH: bool
    EVENS_FIRST: bool
    PACKED: int  # the size of each part of the packed weight, or 0
    COLUMN_STRIDE: int
    OUTPUT_STRIDE: int
    SLOT: int = 0  # these two are for a grid
    WINDOW: tuple[float, ...] = ()
    KNOTS: int = 0  # and the rest for a knotted basis; this is the length of a row
    IS_BUMP: bool = False
    DEGREE: int = 0
    FORGIVING: bool = False
    NORMALIZE: bool = False
    GUARD: float = 1.0


class Problem(NamedTuple):
    """What the choice of a compiled kernel depends on. The shape and dtype are the weight's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    basis: Basis | Knotted
    branch: bool
    terms: Terms
    plain: bool  # whether there is no s
    wanted: Wanted | None  # None for the forward direction
    factors: Factors | None = None  # of a jet
    precision: str = ""  # these two can change from call to call
    packs: bool = False


class TooLarge(Exception):
    """A kernel spills registers, or leaves no shared memory for a second block to hide its waits."""


class Variant(Launcher):
    """A kernel with its constants: one set, or for `gradients` two, of which one may be None."""

    def __init__(self, kernel: str, problem: Problem, must_fit: bool, *constants: Constants | None) -> None:
        basis, stages = problem.basis, max(K.STAGES for K in constants if K)
        if (profile := getattr(profiles, basis.family, getattr(knotted, basis.family, None))) is None:
            raise NotImplementedError(f"the {basis.name} basis needs a function {basis.family!r} in triton/profiles.py")
        last_arguments = profile, *[K and _wrapped(K) for K in constants]
        options = {"num_warps": tiles.WARPS, "num_stages": stages}
        super().__init__(getattr(kernels, kernel), problem.device, last_arguments, **options)
        self.constants: Any = constants
        self.must_fit = must_fit and self.chip.is_ptx

    def run(self, programs: int, tensors: tuple[torch.Tensor | None, ...], counts: tuple[int, ...]) -> None:
        """Triton specialises on a tensor's dtype and alignment, and on whether a count needs 64 bits: the rows can."""
        kinds = [None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors]
        self.launch(programs, tensors + counts, (*kinds, max(counts, default=0) >= 2**31))

    def check(self, arguments: tuple[Any, ...]) -> None:
        """For aligned tensors, so that where they lie never changes the tile, and with it the result's last bits."""
        if self.must_fit:
            aligned = [getattr(argument, "dtype", argument) for argument in arguments]
            kernel = self.kernel.warmup(*aligned, *self.last_arguments, grid=(1,), **self.options)
            reserved = 1024  # for each block, by the driver
            if 2 * kernel.metadata.shared + reserved > self.chip.shared_memory or spilled_bytes(kernel):
                raise TooLarge


@functools.lru_cache(maxsize=1024)
def spilled_bytes(kernel: Any) -> int:
    try:
        return int(re.findall(r"STACK:(\d+)", dump(kernel, "-res-usage"))[0])
    except (OSError, RuntimeError, IndexError, subprocess.CalledProcessError):  # a build of Triton without the tool
        return 0


def dump(kernel: Any, flag: str) -> str:
    """What NVIDIA's cuobjdump, which comes with Triton, says of a compiled kernel."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, flag, str(file)]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def _wrapped(K: Constants) -> Constants:
    """Triton 3.6 compiles a field as a constant only if it is wrapped, and its interpreter needs plain values."""
    return K if triton.knobs.runtime.interpret else Constants(*map(tl.constexpr, K))


@functools.lru_cache(maxsize=1024)
def variants(kernel: str, problem: Problem, step: int) -> tuple[Variant, Variant | None]:
    """The kernel, and the one that packs its weight if it takes a packed one."""
    wanted = problem.wanted or Wanted(x=False, weight=False, s=False)
    if kernel != "gradients":
        constants = [_constants(kernel, problem, step, wanted.x)]
    elif wanted.x and wanted.weight and (both := _constants("both", problem, step, True)):
        constants = [None, both]
    else:
        constants = [
            _constants("input_grad", problem, step, wanted.x) if wanted.x or wanted.s else None,
            _constants("weight_grad", problem, step, False) if wanted.weight else None,
        ]
    first = constants[0]
    pack = Variant("pack", problem, False, first) if first and first.PACKED else None
    return Variant(kernel, problem, step < tiles.LAST_STEP, *constants), pack


def _constants(kernel: str, problem: Problem, step: int, for_x: bool) -> Constants | None:
    """None if the kernel has no tile for this problem."""
    (outputs, inputs, centres), basis, terms = problem.shape, problem.basis, problem.terms
    chip, order = tiles.card(problem.device), highest_order(terms, for_x)
    is_light = problem.plain and isinstance(basis, Basis)
    tile = tiles.tile_for(kernel, outputs, centres + problem.branch, problem.precision, chip, is_light, step)
    if tile is None:
        return None
    span = tiles.span(centres, tile.centres - problem.branch)
    has_runs = isinstance(basis, Gaussian) and problem.plain  # higher derivatives would magnify a run's errors
    cuts = tiles.cuts(kernel, span + problem.branch)
    columns = cdiv(inputs, tiles.INPUTS) * tiles.INPUTS * cdiv(centres, span) * cuts[-1]
    padded_outputs = cdiv(outputs, tile.outputs) * tile.outputs
    # Tensor cores want the axis that a product sums over to be adjacent in memory.
    column_stride, output_stride = (1, columns) if kernel == "forward" else (padded_outputs, 1)
    is_packed = problem.packs and kernel in ("forward", "input_grad")
    return Constants(
        I=inputs,
        O=outputs,
        G=centres,
        CONSTANTS=basis.constants,
        ORDER=order,
        PRECISION=_input_precision(problem, chip),
        IS_PTX=chip.is_ptx,
        IS_HOPPER=chip.is_hopper,
        BLOCK_B=tile.rows,
        BLOCK_I=tiles.INPUTS,
        BLOCK_O=tile.outputs,
        STAGES=tile.stages,
        GIVES_DX=kernel == "both",
        SPAN=span,
        RUN=cdiv(span, cdiv(span, LONGEST_RUN)) if has_runs else 0,
        CUTS=cuts,
        BRANCH=problem.branch,
        EVENS_FIRST=kernel == "forward" and problem.precision != "half",
        PACKED=is_packed * columns * padded_outputs,
        COLUMN_STRIDE=is_packed * column_stride,
        OUTPUT_STRIDE=is_packed * output_stride,
        **_term_constants(terms, problem.factors),
        **_basis_constants(basis, centres, order),
    )


def _term_constants(terms: Terms, factors: Factors | None) -> dict[str, Any]:
    by_channel: list[list[tuple[int, int, int]]] = [[] for _ in range(channel_count(terms))]
    for place, (channel, order) in enumerate(terms):
        index, power = factors[place] if factors else (place, 1)
        by_channel[channel].append((index, order, power))
    slots = itertools.chain(*itertools.zip_longest(*by_channel, fillvalue=(-1, -1, 1)))
    columns = zip(("TERM_INDICES", "TERM_ORDERS", "TERM_POWERS"), zip(*slots, strict=True), strict=True)
    return {"CHANNELS": len(by_channel), "IS_JET": factors is not None, **dict(columns)}


def _input_precision(problem: Problem, chip: tiles.Card) -> str:
    if problem.dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
        return "widened"
    return {"half": "ieee", "tf32": "tf32", "float32": chip.exact_float32}[problem.precision]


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


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
