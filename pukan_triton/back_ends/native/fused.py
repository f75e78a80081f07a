"""The CPU kernels in csrc/, called through ctypes. Importing this module fails if they were not built."""

import ctypes
import importlib.util
import math
import struct

import torch
from torch import Tensor

from ...bases import BASES, matern_polynomial, window
from ...grid import Grid
from ..contract import (
    MAX_KERNEL_ORDER,
    Gradients,
    Terms,
    Wanted,
    channel_count,
    empty_gradients,
    feature_dtype,
    highest_order,
    output_shape,
)

_LANES = {"avx512": 16, "avx2": 8, "default": 4}  # float32 values in a vector
_capability = torch.backends.cpu.get_cpu_capability().lower()
INSTRUCTION_SET = _capability if _capability in _LANES else "default"

_library = importlib.util.find_spec("_pukan_triton_cpu") and importlib.util.find_spec(
    f"_pukan_triton_cpu.{INSTRUCTION_SET}"
)
if _library is None:
    raise ImportError("the CPU kernels were not built; install a C++ compiler, then reinstall with --no-cache-dir")
_run = ctypes.CDLL(_library.origin).pukan_run_v1
_parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value

# The structs of csrc/api.h.
_FAMILIES = ("gaussian", "matern", "cubic")
ROUTES = ("dense", "edges", "band", "flat")
_PLAN = struct.Struct("11q16d3P")
_TENSORS = struct.Struct("2qP2q3P3q4P")


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> Tensor:
    dtype = feature_dtype(weight.dtype)
    if x.dtype != dtype or weight.dtype != dtype:
        return forward(x.to(dtype), weight.to(dtype), _cast(s, dtype), grid, terms).to(weight.dtype)
    y = x.new_empty(output_shape(x, weight, s, terms))
    _launch(x, weight, s, grid, terms, None, (0, 0, 0, 0, y.data_ptr(), 0, 0, 0))
    return y


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
) -> Gradients:
    dtype = feature_dtype(weight.dtype)
    if x.dtype != dtype or weight.dtype != dtype or v.dtype != dtype:
        dx, dweight, ds = gradients(x.to(dtype), weight.to(dtype), _cast(s, dtype), v.to(dtype), grid, terms, wanted)
        return _cast(dx, x.dtype), _cast(dweight, weight.dtype), _cast(ds, x.dtype)
    results, v = empty_gradients(x, weight, s, wanted), v.resolve_neg()
    addresses = [0 if result is None else result.data_ptr() for result in results]
    _launch(x, weight, s, grid, terms, wanted, (v.data_ptr(), *(0, *v.stride())[-3:], 0, *addresses))
    return results


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _launch(
    x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms, wanted: Wanted | None, rest: tuple[int, ...]
) -> None:
    """`wanted` is None for the forward pass, and `rest` holds the fields of `Tensors` from v on."""
    rows = x.shape[0]
    key = (weight.shape, x.dtype, terms, s is None, wanted, rows.bit_length())
    plan = grid.cache.get(key) or grid.cache.setdefault(key, _plan(x, weight, s is None, grid, terms, wanted))
    # A lazily negated view, such as the imaginary part of a conjugate, holds the other sign in memory.
    x, weight = x.resolve_neg(), weight.contiguous().resolve_neg()
    s = None if s is None else s.contiguous().resolve_neg()
    s_address = 0 if s is None else s.data_ptr()
    tensors = _TENSORS.pack(
        torch.get_num_threads(), rows, x.data_ptr(), *x.stride(), weight.data_ptr(), s_address, *rest
    )
    if _run(plan[0], tensors):
        raise MemoryError("the CPU kernels could not allocate their scratch memory")


def _plan(
    x: Tensor, weight: Tensor, plain: bool, grid: Grid, terms: Terms, wanted: Wanted | None
) -> tuple[bytes, Tensor, Tensor]:
    """The packed Plan, and the tensors that it points to."""
    outputs, inputs, centres = weight.shape
    basis, order = BASES[grid.basis], highest_order(terms, wanted is not None and wanted.x)
    width = window(grid.basis, grid.scale, x.dtype, order)
    costs = route_costs(x, outputs, centres, width, terms, wanted is not None)
    serves = {"dense": plain, "edges": True, "band": width < centres, "flat": plain}
    route = min((route for route in ROUTES if serves[route]), key=costs.__getitem__)
    term_table = torch.tensor(terms, dtype=torch.int64, device="cpu")
    bounds = grid.bounds(inputs, x.dtype, x.device)
    plan = _PLAN.pack(
        _FAMILIES.index(basis.family),
        ROUTES.index(route),
        centres,
        width if route == "band" else centres,
        grid.normalize,
        x.dtype == torch.float64,
        inputs,
        outputs,
        channel_count(terms),
        len(terms),
        order,
        grid.scale,
        grid.guard,
        grid.reach(x.dtype),
        basis.rate,
        *[q for n in range(MAX_KERNEL_ORDER + 1) for q in matern_polynomial(grid.basis, n)],
        term_table.data_ptr(),
        bounds.data_ptr(),
        _parallel_for,
    )
    return plan, term_table, bounds


def route_costs(x: Tensor, O: int, G: int, K: int, terms: Terms, backward: bool) -> dict[str, float]:
    """Rough nanoseconds per input on each route, for G centres and a window of K.

    Each sum is features + products + work per output + moving the weight. The factors are a least-squares fit to
    timings of random shapes, on AVX2 and AVX-512.
    """
    lanes = _LANES[INSTRUCTION_SET] * 4 // x.element_size()
    rows = 2 ** x.shape[0].bit_length() * 0.7  # one choice for all row counts that share a plan
    row_vectors, output_vectors = math.ceil(rows / lanes), math.ceil(O / lanes)
    orders = highest_order(terms) - min(order for _, order in terms) + 1
    if backward:
        dense = (
            row_vectors * G * (5.5 + 0.14 * O) + rows * G * output_vectors * 0.16 + G * (0.3 * O + 2.5 * output_vectors)
        )
        edges = row_vectors * (G * (4.4 + 0.34 * O * orders) + 2 * O * len(terms)) + G * O
        products = rows * (K * (0.3 * output_vectors + 0.3) + 2.4 * output_vectors)
        band = row_vectors * K * 8 + products * len(terms) + G * (0.3 * O + 2.7 * output_vectors)
        flat = row_vectors * G * 6 + rows * G * (0.8 + 0.3 * O / lanes) + G * O * 0.15
    else:
        flat = row_vectors * G * 3.2 + rows * G * (0.7 + 0.25 * O / lanes) + G * O * 0.02
        dense = row_vectors * (G * (3.2 + 0.14 * O) + 0.4 * O) + G * output_vectors * 0.5
        edges = row_vectors * (G * (3.1 + 0.14 * O * orders) + 1.7 * O * len(terms)) + G * output_vectors * 0.5
        products = rows * (K * 0.15 + 0.9) * output_vectors
        band = row_vectors * K * 6 + products * len(terms) + G * (0.3 * O + 1.5 * output_vectors)
    return {"dense": dense, "edges": edges, "band": band, "flat": flat}
