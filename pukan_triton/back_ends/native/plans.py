"""What the CPU kernels are told about a kind of call: its sizes, its window and its cheapest route."""

import ctypes
import functools

import torch

from ...bases import Knotted
from ...grid.table import BOUNDS, Header
from ..protocol import REACH_IN_SCALES, REACH_OF_A_RATIO, Terms, channel_count, highest_order
from . import library
from .costs import Job, Way, cost
from .library import INSTRUCTION_SET, LANES, ROUTES, Plan
from .pieces import pieces

FORWARD, GRADIENTS, STORED = "forward", "gradients", "stored"  # the last is `expand` and `contract`, and its own route
_MOST_UNSORTED_OUTPUTS = 4 * LANES[INSTRUCTION_SET]  # csrc/cells.h takes up to four vectors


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
    job = Job(
        max(1, 0.7 * 2**row_bits),
        outputs,
        centres,
        terms,
        task == GRADIENTS,
        LANES[INSTRUCTION_SET] * 4 // dtype.itemsize,
    )
    if (family := library.LIBRARY.pukan_family(basis.family.encode())) < 0:
        raise NotImplementedError(f"the {basis.name} basis needs a struct named {basis.family!r} in csrc/profiles.h")
    way = Way(STORED, centres) if task == STORED else cheapest_way(header, job, dtype, plain, for_x)
    is_ratio = header.normalize and header.guard == 0
    fitted = pieces(header, centres, order) if way.powers else library.Pieces()
    result = Plan(
        family=family,
        route=ROUTES.index(way.route),
        centres=centres,
        window=min(basis.window(dtype, order).at(header.scale), centres) if way.route == "band" else centres,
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
        unsorted=way.unsorted,
        scale=header.scale,
        guard=header.guard,
        reach=REACH_OF_A_RATIO[dtype] if is_ratio else REACH_IN_SCALES * header.scale,
        domain_chosen=header.domain_chosen,
        constants=basis.constants,
        pieces=fitted,
        terms=(ctypes.c_int64 * (2 * len(terms)))(*[value for term in terms for value in term]),
        parallel_for=library.PARALLEL_FOR,
    )
    result.kept = fitted  # the field is a copy, which does not keep the fits' memory
    return result


def ways(header: Header, job: Job, dtype: torch.dtype, plain: bool, for_x: bool, with_pieces: bool = True) -> list[Way]:
    """Those that serve the call."""
    order, G = highest_order(job.terms, for_x), job.centres
    found = [Way(route, G) for route in (("dense", "flat", "edges") if plain else ("edges",))]
    if (window := header.basis.window(dtype, order).at(header.scale)) < G:
        found.append(Way("band", window))
    if with_pieces and plain and dtype == torch.float32 and (fitted := pieces(header, G, order)).powers:
        if job.outputs > job.lanes:
            found.append(Way("band", fitted.span, fitted.powers))
        if job.outputs <= _MOST_UNSORTED_OUTPUTS:
            found.append(Way("band", fitted.span, fitted.powers, unsorted=True))
    return found


def cheapest_way(header: Header, job: Job, dtype: torch.dtype, plain: bool, for_x: bool) -> Way:
    # A fit takes milliseconds, and polynomials never pay with fewer rows than this.
    found = ways(header, job, dtype, plain, for_x, job.rows > 4 * job.centres)
    if plain and isinstance(header.basis, Knotted):  # a window's knots are gathered, which only a narrow one repays
        found = [way for way in found if way.route != "band" or 4 * way.evaluated < job.centres]
    return min(found, key=lambda way: cost(job, way))
