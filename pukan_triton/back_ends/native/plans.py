"""What the CPU kernels are told about a kind of call: its sizes, its window and its cheapest route."""

import ctypes
import functools
import math

import torch

from ...bases import Knotted
from ...grid.table import BOUNDS, Header
from ..protocol import REACH_IN_SCALES, REACH_OF_A_RATIO, Terms, channel_count, highest_order
from . import library
from .library import INSTRUCTION_SET, LANES, ROUTES, Plan

FORWARD, GRADIENTS, STORED = "forward", "gradients", "stored"  # the last is `expand` and `contract`, and its own route


@functools.lru_cache(maxsize=256)
def plan(
    header: Header,
    weight_shape: tuple[int, ...],
    dtype: torch.dtype,
    terms: Terms,
    plain: bool,
    task: str,
    for_x: bool,
    row_bits: int,
) -> Plan:
    """Row counts of one bit length share a plan."""
    (outputs, inputs, centres), basis, order = weight_shape, header.basis, highest_order(terms, for_x)
    window = basis.window(dtype, order).at(header.scale)
    costs = route_costs(0.7 * 2**row_bits, dtype.itemsize, outputs, centres, window, terms, task == GRADIENTS)
    serves = {"dense": plain, "edges": True, "band": window < centres, "flat": plain}
    route = task if task == STORED else min(filter(serves.get, costs), key=costs.__getitem__)
    if (family := library.LIBRARY.pukan_family(basis.family.encode())) < 0:
        raise NotImplementedError(f"the {basis.name} basis needs a struct named {basis.family!r} in csrc/profiles.h")
    is_ratio = header.normalize and header.guard == 0
    return Plan(
        family=family,
        route=ROUTES.index(route),
        centres=centres,
        window=window if route == "band" else centres,
        normalize=header.normalize,
        is_double=dtype == torch.float64,
        inputs=inputs,
        outputs=outputs,
        channels=channel_count(terms),
        term_count=len(terms),
        order=order,
        bounds_start=BOUNDS,
        knots=basis.row_length(centres) if isinstance(basis, Knotted) else 0,
        forgiving=isinstance(basis, Knotted) and basis.forgiving,
        scale=header.scale,
        guard=header.guard,
        reach=REACH_OF_A_RATIO[dtype] if is_ratio else REACH_IN_SCALES * header.scale,
        domain_chosen=header.domain_chosen,
        constants=basis.constants,
        terms=(ctypes.c_int64 * (2 * len(terms)))(*[value for term in terms for value in term]),
        parallel_for=library.PARALLEL_FOR,
    )


def route_costs(rows: float, itemsize: int, O: int, G: int, K: int, terms: Terms, backward: bool) -> dict[str, float]:
    """Rough nanoseconds per input on each route, for G centres and a window of K.

    Each sum is features + products + work per output + moving the weight. The factors are a least-squares fit to
    timings of random shapes, on AVX2 and AVX-512.
    """
    lanes = LANES[INSTRUCTION_SET] * 4 // itemsize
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
