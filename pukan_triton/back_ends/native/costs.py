"""What a way through the CPU kernels costs: amounts of work, at prices that `python -m bench.route_costs` fits."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from ..protocol import PLAIN, Terms, highest_order
from .library import INSTRUCTION_SET

# The default instruction set has no file of its own. Like AVX2, it has short vectors.
PRICES_FILE = Path(__file__).with_name("prices") / ("avx512.json" if INSTRUCTION_SET == "avx512" else "avx2.json")
PRICES: dict[str, dict[str, float]] = json.loads(PRICES_FILE.read_text())  # nanoseconds, by `price_list` and work


class Job(NamedTuple):
    rows: float
    outputs: int
    centres: int
    terms: Terms
    backward: bool
    lanes: int  # in a vector


class Way(NamedTuple):
    route: str
    evaluated: int  # centres for each row, or that a cell's polynomials are made from
    powers: int = 0  # of those polynomials, on the band route
    unsorted: bool = False  # each row reads its own cell's polynomials


def cost(job: Job, way: Way) -> float:
    """Rough nanoseconds for each input."""
    amounts = work(job, way)
    return sum(price * amounts[name] for name, price in PRICES[price_list(job, way)].items())


def price_list(job: Job, way: Way) -> str:
    method = way.route if not way.powers else "unsorted cells" if way.unsorted else "sorted cells"
    return f"{method}, {'backward' if job.backward else 'forward'}"


def work(job: Job, way: Way) -> dict[str, float]:
    """For each input. No route does all of these, and the fit finds which it does."""
    rows, O, G, terms, _, lanes = job
    row_vectors, output_vectors = math.ceil(rows / lanes), math.ceil(O / lanes)
    orders = highest_order(terms) - min(order for _, order in terms) + 1
    scaled = 0 if terms is PLAIN else len(terms)
    depth, features = way.powers or way.evaluated, 0 if way.powers else way.evaluated
    tiles = math.ceil(rows / (2048 if O <= 64 else 1024))
    runs = min(rows, tiles * (G if way.powers else G - way.evaluated + 1))
    return {
        "calls": 1,
        "rows": rows,
        "features": rows * features,
        "feature vectors": row_vectors * features,
        "derivative vectors": row_vectors * features * highest_order(terms),
        "output vectors along rows": row_vectors * O,
        "term vectors along rows": row_vectors * O * scaled,
        "output vectors": rows * output_vectors,
        "terms": rows * scaled,
        "term vectors": rows * output_vectors * scaled,
        "products along rows": row_vectors * depth * O * orders,
        "products along outputs": rows * depth * output_vectors * orders,
        "products along centres": rows * depth * O / lanes,
        "weights": G * O,
        "weight vectors": G * output_vectors,
        "runs": runs * orders,
        "run vectors": runs * orders * output_vectors * way.evaluated * max(1, way.powers),
    }
