"""Check a GPU from a plain checkout: the value tests, then the benchmark, within a time limit.

Needs only torch, Triton, numpy, pytest and matplotlib. Results are saved as they come, most important first.
With no GPU it rehearses every step on the CPU, with Triton's interpreter and one small shape.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from .races import GPU_SHAPES

TEST_FILES = ("triton", "values", "tensors", "derivatives", "training", "tracing")
PRECISIONS = {"float32": [], "bfloat16": ["--dtype", "bfloat16"], "tf32": ["--tf32"]}


def start(name: str, arguments: list[str], out: Path) -> subprocess.Popen:
    with (out / f"{name}.log").open("w") as log:
        return subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=subprocess.STDOUT)


def finish(name: str, process: subprocess.Popen, deadline: float, out: Path) -> bool:
    """Wait, say how it went, and return whether it passed. Running out of time is not passing."""
    try:
        outcome = "FAILED" if process.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        process.kill()
        outcome = "OUT OF TIME"
    last_lines = (out / f"{name}.log").read_text().strip().splitlines()[-1 if outcome == "passed" else -15 :]
    print(f"{name}: {outcome}", *last_lines, sep="\n    ", flush=True)
    return outcome == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="a folder")
    parser.add_argument("--minutes", type=float, default=7.5)
    options = parser.parse_args()
    out, deadline, gpu = options.out, time.monotonic() + 60 * options.minutes, torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if gpu else "No GPU: a rehearsal, whose timings mean nothing.", flush=True)
    os.environ.update({"OMP_NUM_THREADS": "1"} if gpu else {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"})

    # Compiling takes the time, and it runs on the CPU: so the tests run side by side, the longest files in shares.
    jobs = {}
    for name in TEST_FILES:
        shares = 4 if gpu and name in ("triton", "values") else 1
        for share in range(shares):
            arguments = [
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                f"tests/test_{name}.py",
                f"--triton-share={share}/{shares}",
            ]
            jobs[f"test_{name}_{share}"] = start(f"test_{name}_{share}", arguments, out)
    passed = [finish(name, process, deadline, out) for name, process in jobs.items()]

    # Timings run one at a time, each precision in its share of what time is left.
    largest_first = sorted(GPU_SHAPES, key=lambda name: ("×" not in name and name != "wide", name))
    for index, (name, flags) in enumerate(PRECISIONS.items()):
        races = [*["network"] * (name == "float32"), *largest_first] if gpu else ["--shape", "20,3,2,4"]
        now = time.monotonic()
        budget = (deadline - now) / (len(PRECISIONS) - index)
        arguments = ["-m", "bench", *races, *flags, "--backend", "triton", "--training-only", "--seconds", "0.3"]
        arguments += ["--out", str(out / name), "--stop-after", str(budget - 15)]
        passed.append(finish(name, start(name, arguments, out), deadline, out))
    print(f"Logs, tables and plots are in {out}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
