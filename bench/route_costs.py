"""Fit the prices from which the CPU back end picks a route, on one thread of this machine."""

import argparse
import json
import math
import random
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch
from scipy.optimize import nnls

from pukan_triton.back_ends.native import costs, fused, library, plans
from pukan_triton.back_ends.native.costs import Job, Way
from pukan_triton.back_ends.protocol import PLAIN, Wanted, output_shape
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid, table

SWEEP = ((0, 0), (1, 1), (2, 1), (3, 2), (4, 2), (3, 1), (4, 1))  # as `derivatives` makes in two dimensions
Timings = tuple[Job, dict[Way, float]]  # nanoseconds for each input


def random_timings(draw: random.Random, lanes: int) -> Iterator[Timings]:
    """Of one random layer's forward and backward calls, on every way that serves them."""
    rows, outputs, centres = (
        round(math.exp(draw.uniform(*map(math.log, span)))) for span in ((1, 6000), (1, 400), (4, 160))
    )
    terms, dtype = draw.choice([PLAIN] * 4 + [SWEEP, ((0, 1),)]), draw.choice([torch.float32] * 4 + [torch.float64])
    inputs = max(4, min(64, 2**23 // (rows * centres * (outputs + 16))))
    x, weight = (torch.rand(rows, inputs, dtype=dtype) - 0.05) / 0.9, torch.randn(outputs, inputs, centres, dtype=dtype)
    s = None if terms is PLAIN else torch.randn(len(terms), rows, inputs, dtype=dtype)
    v = torch.randn(output_shape(x, weight, s, terms), dtype=dtype)
    grid = table_of(Grid.create(inputs, centres, scale=draw.choice([1.0, 1.5, 1.5, 2.0])), inputs, x)
    wanted = Wanted(True, True, s is not None)
    for backward in (False, True):
        job, times = Job(rows, outputs, centres, terms, backward, lanes * 4 // dtype.itemsize), {}
        for way in plans.ways(table.header_of(grid), job, dtype, s is None, backward):
            plans.plan.cache_clear()
            with mock.patch.object(plans, "cheapest_way", return_value=way):
                if backward:
                    times[way] = kernel_time(lambda: fused.gradients(x, weight, s, v, grid, terms, wanted)) / inputs
                else:
                    times[way] = kernel_time(lambda: fused.forward(x, weight, s, grid, terms)) / inputs
        plans.plan.cache_clear()
        yield job, times


def kernel_time(call: object) -> float:
    """The least nanoseconds that the call spends in the library."""
    times, run = [], library.LIBRARY.pukan_run

    def timed(*arguments: object) -> int:
        times.extend(timeit.repeat(lambda: run(*arguments), number=1, repeat=4))
        return 0

    with mock.patch.object(library.LIBRARY, "pukan_run", timed):
        call()  # type: ignore[operator]
    return 1e9 * min(times)


def fitted_prices(timings: list[Timings]) -> dict[str, dict[str, float]]:
    """Those of least relative error that are not negative."""
    rows = defaultdict(list)
    for job, times in timings:
        for way, nanoseconds in times.items():
            if nanoseconds < 4 * min(times.values()):  # a hopeless way's time need not be known well
                rows[costs.price_list(job, way)].append({k: n / nanoseconds for k, n in costs.work(job, way).items()})
    prices = {}
    for name, shares in sorted(rows.items()):
        matrix = np.array([list(row.values()) for row in shares])
        solution = nnls(matrix, np.ones(len(matrix)), maxiter=10_000)[0]
        prices[name] = {work: float(f"{price:.2g}") for work, price in zip(shares[0], solution, strict=True) if price}
    return prices


def losses(timings: list[Timings], prices: dict[str, dict[str, float]]) -> str:
    with mock.patch.dict(costs.PRICES, prices):
        ratios = [
            times[min(times, key=lambda way: costs.cost(job, way))] / min(times.values()) for job, times in timings
        ]
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.3f} times the fastest way's time on average, and {max(ratios):.2f} at worst"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.route_costs", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="to spend timing")
    parser.add_argument("--write", action="store_true", help="replace the package's prices for this instruction set")
    options = parser.parse_args()
    torch.set_num_threads(1)
    timings: list[Timings] = []
    draw, deadline = random.Random(0), time.perf_counter() + options.seconds
    while time.perf_counter() < deadline:
        timings += random_timings(draw, library.LANES[library.INSTRUCTION_SET])
    held_out = len(timings) // 4
    prices = fitted_prices(timings[held_out:])
    print(f"{len(timings)} calls on {library.INSTRUCTION_SET}. On the {held_out} that the fit did not see,")
    print(f"the package's prices pick a way that takes {losses(timings[:held_out], costs.PRICES)};")
    print(f"the new ones, {losses(timings[:held_out], prices)}.")
    if options.write:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in prices.items())
        costs.PRICES_FILE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
