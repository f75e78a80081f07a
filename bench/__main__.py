"""Race pukan_triton against the same maths in eager and compiled PyTorch."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from pukan_triton.back_ends import NAMES
from pukan_triton.bases import BASES

from . import convolutions, races, report
from . import derivative_races as pde
from .measure import Race, measure
from .races import GPU_SHAPES, SHAPES, Settings, Shape
from .stand_ins import EfficientKANStandIn, FastKANStandIn

DEFAULT = ("paper", "pde", "digits", "unet", "network")
SMALL_NETWORKS = (([2, 12, 12, 1], 20), ([8, 32, 32, 4], 8))
POINTS = (1000, 16384)
Heat = Callable[[Settings], Iterator[Race]]


def catalogue(device: torch.device) -> dict[str, list[Heat]]:
    """Everything that can be named on the command line."""
    heats: dict[str, list[Heat]] = {n: [partial(races.layer_races, n, shape)] for n, shape in GPU_SHAPES.items()}
    heats["layers"] = [heats[name][0] for name in (GPU_SHAPES if device.type == "cuda" else SHAPES)]
    heats["others"] = [partial(races.layer_races, name, shape) for name, shape in races.OTHER_SHAPES.items()]
    heats["branch"] = [partial(races.branch_races, name, shape) for name, shape in SHAPES.items()]
    heats["network"] = [partial(races.network_races, 1000, [2, 12, 12, 1], 20)]
    heats["small"] = [partial(races.network_races, rows, *network) for network in SMALL_NETWORKS for rows in (1, 8, 64)]
    heats["helmholtz"] = [partial(pde.helmholtz_races, b, n) for b in ("gaussian", "matern52") for n in POINTS]
    heats["wrapped"] = [partial(pde.wrapped_races, inputs, n) for inputs in (2, 20) for n in POINTS]
    heats["laplacian"] = [partial(pde.laplacian_races, 20, n) for n in POINTS]
    heats["orders"] = [partial(pde.order_races, equation, n) for equation in ("KdV", "beam") for n in POINTS]
    heats["orders"].append(partial(pde.order_races, "plate", POINTS[0]))  # at more, the baseline runs out of memory
    heats["transforms"] = [partial(pde.transform_races, n) for n in POINTS]
    heats["derivatives"] = [heat for name in ("wrapped", "laplacian", "orders", "transforms") for heat in heats[name]]
    heats["convolutions"] = [partial(convolutions.convolution_races, stack) for stack in convolutions.STACKS]
    heats["swap"] = [
        partial(races.swap_races, name, layer, *size)
        for name, layer in (("FastKAN", FastKANStandIn), ("efficient-kan", EfficientKANStandIn))
        for size in ((8192, 128), (65536, 32))
    ]
    heats["all"] = [heat for name in ("layers", "network", "helmholtz", "swap") for heat in heats[name]]
    return heats


def shape_argument(text: str) -> Shape:
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.strip().isdigit() and int(size) > 0 for size in sizes) or int(sizes[3]) < 2:
        raise argparse.ArgumentTypeError(f"expected ROWS,IN,OUT,CENTRES such as 4096,32,32,20; got {text!r}")
    return Shape(*map(int, sizes))


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of: {', '.join(catalogue(torch.device('cpu')))} (default: {' '.join(DEFAULT)})")
    add(
        "--shape",
        type=shape_argument,
        action="append",
        default=[],
        metavar="ROWS,IN,OUT,CENTRES",
        help="your own layer",
    )
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32")
    add("--tf32", action="store_true", help="allow TF32 for everyone, on a GPU")
    add("--autocast", action="store_true", help="run the single layers under bfloat16 autocast")
    add("--basis", choices=list(BASES), default="gaussian", help="of the single layers")
    add("--scale", type=float, help="of the single layers")
    add("--base-branch", action="store_true", help="add a SiLU branch to the single layers")
    add("--backend", choices=NAMES, default="auto")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--training-only", action="store_true", help="skip the forward-only races")
    add("--no-compile", action="store_true", help="skip torch.compile, which takes most of the time")
    add("--seconds", type=float, default=2.0, help="to spend timing each race")
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="start no further case after this")
    add("--out", type=Path, default=Path("results/bench"), help="writes OUT.json, OUT.md and OUT.png after each race")
    return parser


def main(argv: Sequence[str]) -> None:
    parser = arguments()
    options = parser.parse_args(argv)
    known = catalogue(options.device)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    heats = [heat for name in options.names or (() if options.shape else DEFAULT) for heat in known[name]]
    heats += [partial(races.layer_races, "custom", shape) for shape in options.shape]

    torch.set_num_threads(options.threads)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if options.tf32 else "ieee"
    settings = Settings(
        options.device,
        getattr(torch, options.dtype),
        options.basis,
        options.scale,
        options.base_branch,
        options.backend,
        not options.no_compile,
        options.autocast,
        (races.TRAINING,) if options.training_only else Settings.tasks,
    )
    about = {"command": " ".join([parser.prog, *argv]), **report.environment(options.device)}
    records, finished, start = [], 0, time.perf_counter()
    for number, heat in enumerate(heats, 1):
        if number > 1 and time.perf_counter() - start > options.stop_after:
            break
        torch.manual_seed(0)
        torch.compiler.reset()  # past a few shapes, torch.compile would stop compiling
        for race in heat(settings):
            print(
                f"[{number}/{len(heats)}, {time.perf_counter() - start:3.0f} s] {race.case}: {race.task}",
                file=sys.stderr,
            )
            records += measure(race, options.device, options.seconds)
            report.save(options.out, about, records)
        finished = number
    print(f"\n{', '.join(f'{key} {value}' for key, value in about.items())}")
    print(f"A ratio is that contestant's time over ours: above 1, ours is faster.\n\n{report.tables(records)}")
    print(f"Saved {finished} of {len(heats)} cases as {options.out}.json, .md and .png")


if __name__ == "__main__":
    main(sys.argv[1:])
