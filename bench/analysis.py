"""How long the tools that look inside a model take on a large layer."""

import argparse
import statistics
import time
from collections.abc import Callable

import matplotlib
import torch
from matplotlib import pyplot

from pukan_triton import PUKANLayer, convert, diagnose, plot_edges, scale_interval
from pukan_triton.tools.markdown import table

from .report import environment
from .stand_ins import EfficientKANStandIn


def calls(width: int, rows: int) -> dict[str, Callable[[], object]]:
    x, layer = torch.rand(rows, width), PUKANLayer(width, width, domain=(0, 1), init="fan_in")
    splines = EfficientKANStandIn(width, width)
    return {
        "`diagnose(layer, x)`": lambda: diagnose(layer, x),
        "`scale_interval(20, x=x)`": lambda: scale_interval(20, x=x),
        "`layer.features(x)`": lambda: layer.features(x),
        "`layer.kernel(x, x[:100])`": lambda: layer.kernel(x, x[:100]),
        "`layer.edges(t)` at 100 points": lambda: layer.edges(torch.linspace(0, 1, 100)),
        "`plot_edges(layer)`": lambda: pyplot.close(plot_edges(layer)),
        "`layer.refine(40)`": lambda: layer.refine(40),
        "`layer.refine(40, x)`": lambda: layer.refine(40, x),
        "`convert` of a spline layer, on 4096 rows": lambda: convert(splines, 2 * x[:4096] - 1),
    }


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.analysis", description=__doc__)
    parser.add_argument("--width", type=int, default=256, help="the layer's inputs, and its outputs")
    parser.add_argument("--rows", type=int, default=100_000, help="of x")
    parser.add_argument("--repeats", type=int, default=3, help="of each call, whose median time is printed")
    options = parser.parse_args()
    matplotlib.use("agg")
    torch.manual_seed(0)
    lines = [("call", "seconds")]
    for name, call in calls(options.width, options.rows).items():
        lines.append((name, f"{statistics.median(seconds(call) for _ in range(options.repeats)):.2g}"))
    print(", ".join(f"{key} {value}" for key, value in environment(torch.device("cpu")).items()))
    print(table(lines))


if __name__ == "__main__":
    main()
