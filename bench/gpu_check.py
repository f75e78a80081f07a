"""Check a GPU from a plain checkout in one short visit: the value tests, then the timings, each with its own deadline.

Needs only torch, Triton, numpy, pytest and matplotlib. It prints its tables, and writes tests.log, timings.json,
timings.md and timings.png as it goes. With no GPU it rehearses every step on the CPU, in Triton's interpreter.
With --sweep it instead times the candidate tiles and routes, and writes the winners to tiles.txt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from . import report
from .races import GPU_SHAPES

# Both lists begin with what tells the most, since a deadline cuts them from the end.
TEST_FILES = ("gpu", "compiled", "training", "triton", "values", "tracing", "derivatives", "tensors")
TELLING_RACES = ("tall×32", "network", "unet×32", "wide", "paper", "pde×32", "language", "helmholtz")
PRECISIONS = {"float32": [], "bfloat16": ["--dtype", "bfloat16"], "tf32": ["--tf32"]}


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


def run_timings(options: argparse.Namespace, scratch: Path, races: list[str]) -> bool:
    """One precision at a time, each in its share of the time that is left."""
    deadline, passed, records = time.monotonic() + options.timing_seconds, True, []
    for index, (precision, flags) in enumerate(PRECISIONS.items()):
        seconds = (deadline - time.monotonic()) / (len(PRECISIONS) - index)
        own_races = [race for race in races if precision != "bfloat16" or race in GPU_SHAPES or "," in race]
        arguments = ["-m", "bench", *own_races, *flags, "--backend", "triton", "--training-only", "--seconds", "0.3"]
        arguments += ["--out", str(scratch / precision), "--stop-after", str(0.75 * seconds)]
        passed &= finish(start(precision, arguments, scratch), time.monotonic() + seconds, options.out)
        if (saved := scratch / f"{precision}.json").exists():
            results = json.loads(saved.read_text(encoding="utf-8"))
            records += [{**record, "task": f"{record['task']}, {precision}"} for record in results["records"]]
            report.save(options.out / "timings", {**results["about"], "command": "python -m bench.gpu_check"}, records)
    print(f"\nA ratio is that contestant's time over ours: above 1, ours is faster.\n\n{report.tables(records)}")
    return passed


def run_sweep(options: argparse.Namespace, scratch: Path) -> bool:
    """Shares of the sweep compile side by side, and then one process has the card to itself."""
    shares = min(os.cpu_count() or 1, 16)
    arguments = ["-m", "bench.tile_sweep", "--seconds=0"]
    deadline = time.monotonic() + 0.7 * options.sweep_seconds
    for job in [start(f"compiling {k + 1}", [*arguments, f"--share={k}/{shares}"], scratch) for k in range(shares)]:
        finish(job, deadline, options.out)  # what it leaves undone is compiled later
    job = start("sweep", ["-m", "bench.tile_sweep"], scratch)
    passed = finish(job, deadline + 0.3 * options.sweep_seconds, options.out)
    (options.out / "tiles.txt").write_bytes(job.log.read_bytes())
    print(*[line for line in job.log.read_text().splitlines() if not line.startswith("#")], sep="\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="a folder")
    parser.add_argument("--tests", nargs="*", default=TEST_FILES, choices=TEST_FILES, help="none skips the tests")
    parser.add_argument("--test-seconds", type=float, default=220)
    parser.add_argument("--timing-seconds", type=float, default=330, help="0 skips the timings")
    parser.add_argument("--sweep", action="store_true", help="time the tiles and routes, and do nothing else")
    parser.add_argument("--sweep-seconds", type=float, default=560)
    options, gpu = parser.parse_args(), torch.cuda.is_available()
    if options.sweep and not gpu:
        parser.error("--sweep needs a GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "tests.log").write_text("")
    print(torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal, whose timings mean nothing.", flush=True)
    os.environ.update({"OMP_NUM_THREADS": "1"} if gpu else {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"})

    races = list(dict.fromkeys([*TELLING_RACES, *GPU_SHAPES])) if gpu else ["--shape=20,3,2,4"]
    with tempfile.TemporaryDirectory() as scratch:
        if options.sweep:
            sys.exit(not run_sweep(options, Path(scratch)))
        tests_passed = not options.tests or run_tests(options, Path(scratch))
        timings_passed = not options.timing_seconds or run_timings(options, Path(scratch), races)
    print(f"Tests {'passed' if tests_passed else 'FAILED'}. The log, tables and plot are in {options.out}")
    sys.exit(not (tests_passed and timings_passed))


if __name__ == "__main__":
    main()
