"""Check a GPU from a plain checkout in one short visit: the value tests, then the timings, each with its own deadline.

Needs only torch, Triton, numpy, pytest and matplotlib. It prints its tables, and writes tests.log, timings.json,
timings.md and timings.png. With no GPU it rehearses every step on the CPU, in Triton's interpreter.
With --sweep it instead times the candidate tiles and routes, and writes the winners to tiles.txt.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined

from . import report, tile_sweep, turns
from .__main__ import catalogue
from .measure import measure
from .races import GPU_SHAPES, TRAINING, Settings, Shape, layer_races

# Both lists begin with what tells the most, since a deadline cuts them from the end.
TEST_FILES = ("gpu", "compiled", "training", "triton", "values", "tracing", "derivatives", "tensors")
RACES = tuple(dict.fromkeys(["helmholtz", "network", "tall×32", "unet×32", "wide", "pde×32", *GPU_SHAPES]))
PRECISIONS = ("float32", "bfloat16", "tf32")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Job(NamedTuple):
    name: str
    process: subprocess.Popen
    log: Path


def start(name: str, arguments: list[str], scratch: Path) -> Job:
    with (log := scratch / f"{name}.log").open("w") as file:
        return Job(name, subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT), log)


def finish(job: Job, deadline: float, out: Path) -> bool:
    """Wait, say how it went, and return whether it passed. Running out of time is not passing."""
    try:
        outcome = "FAILED" if job.process.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        job.process.kill()
        outcome = "OUT OF TIME"
    text = job.log.read_text().strip()
    with (out / "tests.log").open("a") as log:
        log.write(f"===== {job.name}: {outcome}\n{text}\n")
    print(f"{job.name}: {outcome}", *text.splitlines()[-1 if outcome == "passed" else -6 :], sep="\n    ", flush=True)
    return outcome == "passed"


def run_tests(options: argparse.Namespace, scratch: Path) -> bool:
    """Compiling takes the time, and it runs on the CPU, so shares run side by side. A hung test costs only its own."""
    deadline, shares = time.monotonic() + options.test_seconds, min(os.cpu_count() or 1, 16)
    arguments = ["-m", "pytest", "-v", "--tb=short", *[f"tests/test_{name}.py" for name in options.tests]]
    arguments += ["-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"]
    jobs = [start(f"tests {k + 1}", [*arguments, f"--triton-share={k}/{shares}"], scratch) for k in range(shares)]
    passed = [finish(job, deadline, options.out) for job in jobs]
    return all(passed)


def timed(name: str, place: int, precision: str, is_rehearsal: bool) -> list[report.Record]:
    """Forward and backward, in one of the cases that `python -m bench` has under this name."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    torch._dynamo.config.recompile_limit = 256  # the baselines of all shapes share their code, and must stay compiled
    torch.manual_seed(0)
    has_gpu, dtype = DEVICE.type == "cuda", torch.bfloat16 if precision == "bfloat16" else torch.float32
    heat = catalogue(DEVICE)[name][place] if has_gpu else functools.partial(layer_races, name, Shape(20, 3, 2, 4))
    races = heat(Settings(DEVICE, dtype, backend="triton", compile=has_gpu, tasks=(TRAINING,)))
    if is_rehearsal:
        for contestant in (each for race in races for each in race.contestants if each.role in ("ours", "compiled")):
            contestant.run()
        return []
    records = [record for race in races for record in measure(race, DEVICE, 0.2)]
    return [{**record, "task": f"{record['task']}, {precision}"} for record in records]


def run_timings(options: argparse.Namespace) -> bool:
    jobs = [
        functools.partial(timed, name, place, precision)
        for name in options.races
        for place in range(len(catalogue(DEVICE)[name]))
        for precision in options.precisions
        if precision == "float32" or name in (*GPU_SHAPES, "others")
    ]
    results = _results_of(jobs, options.timing_seconds)
    records = [record for own in results.values() for record in own]
    about = {"command": " ".join(["python -m bench.gpu_check", *sys.argv[1:]]), **report.environment(DEVICE)}
    report.save(options.out / "timings", about, records)
    print(f"\nA ratio is that contestant's time over ours: above 1, ours is faster.\n\n{report.tables(records)}")
    return len(results) == len(jobs)


def run_sweep(options: argparse.Namespace) -> bool:
    chip = tile_sweep.tiles.card(DEVICE)
    trials = list(tile_sweep.trials(chip, tile_sweep.ROWS))
    results = _results_of(
        [functools.partial(tile_sweep.timed, trial, DEVICE) for trial in trials], options.sweep_seconds
    )
    finished = [(trials[index], times) for index, times in results.items()]
    print(settings := tile_sweep.settings_from(chip, finished))
    lines = [tile_sweep.as_comment(*result) for result in finished]
    (options.out / "tiles.txt").write_text("\n".join([*lines, settings, ""]), encoding="utf-8")
    return len(results) == len(trials)


def _results_of(jobs: Sequence[functools.partial], seconds: float) -> dict[int, Any]:
    """Of the jobs that succeeded in time, in their order."""
    results = {}
    for index, result in turns.in_turns(jobs, seconds):
        if isinstance(result, Exception):
            print(f"{jobs[index].args}: FAILED\n{result}", flush=True)
        else:
            results[index] = result
    print(f"Timed {len(results)} of {len(jobs)} cases")
    return dict(sorted(results.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="a folder")
    parser.add_argument("--tests", nargs="*", default=TEST_FILES, choices=TEST_FILES, help="none skips the tests")
    parser.add_argument("--test-seconds", type=float, default=220)
    parser.add_argument("--timing-seconds", type=float, default=330, help="0 skips the timings")
    parser.add_argument(
        "--races",
        nargs="+",
        default=RACES,
        choices=catalogue(DEVICE),
        metavar="NAME",
        help="as `python -m bench` names them",
    )
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS, help="of the single layers")
    parser.add_argument("--sweep", action="store_true", help="time the tiles and routes, and do nothing else")
    parser.add_argument("--sweep-seconds", type=float, default=560)
    options, gpu = parser.parse_args(), torch.cuda.is_available()
    if options.sweep and not gpu:
        parser.error("--sweep needs a GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal, whose timings mean nothing.", flush=True)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # each core has a process of its own
    if options.sweep:
        sys.exit(not run_sweep(options))

    (options.out / "tests.log").write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        tests_passed = not options.tests or run_tests(options, Path(scratch))
    timings_passed = not options.timing_seconds or run_timings(options)
    print(f"Tests {'passed' if tests_passed else 'FAILED'}. The log, tables and plot are in {options.out}")
    sys.exit(not (tests_passed and timings_passed))


if __name__ == "__main__":
    main()
