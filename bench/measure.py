"""Check, time and weigh the contestants of one race."""

import ctypes
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

Role = Literal["ours", "eager", "compiled", "context"]


@dataclass
class Contestant:
    name: str
    role: Role  # "context" computes something else: it is timed, but is no baseline and is not checked
    run: Callable[[], Sequence[Tensor]]
    comparable: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list  # brings its results to the others' layout


@dataclass
class Race:
    suite: str
    case: str
    task: str
    contestants: list[Contestant]
    tolerance: float  # relative RMS difference allowed between two right results


def measure(race: Race, device: torch.device, seconds: float) -> list[dict[str, Any]]:
    """One record for each contestant. Baselines that run out of GPU memory are left out."""
    contestants = _checked(race)
    repeats = {c.name: max(1, int(0.005 / max(_time(c, device, 1), 1e-6))) for c in contestants}
    times: dict[str, list[float]] = {c.name: [] for c in contestants}
    order, deadline, rounds = random.Random(0), time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:  # interleaved, so that a noisy spell hits everyone
        for contestant in order.sample(contestants, len(contestants)):
            times[contestant.name].append(_time(contestant, device, repeats[contestant.name]))
        rounds += 1
    return [
        {
            "suite": race.suite,
            "case": race.case,
            "task": race.task,
            "contestant": c.name,
            "role": c.role,
            "ms": round(1e3 * statistics.median(times[c.name]), 4),
            "rounds": rounds,
            "peak_mib": round(_peak_bytes(c, device) / 2**20, 2),
        }
        for c in contestants
    ]


def _checked(race: Race) -> list[Contestant]:
    """Run everyone once, which also compiles, and insist that all compute what the first does."""
    expected, finishers = None, []
    for contestant in race.contestants:
        try:
            results = contestant.comparable(contestant.run())
        except torch.OutOfMemoryError:
            if contestant.role == "ours":
                raise
            print(f"{race.case}: {contestant.name} ran out of memory", file=sys.stderr)
            continue
        finishers.append(contestant)
        if contestant.role == "context":
            continue
        expected = expected or results
        for result, wanted in zip(results, expected, strict=True):
            difference = float(
                (result.detach().float() - wanted.detach().float()).norm() / wanted.detach().float().norm()
            )
            if not difference <= race.tolerance:
                raise AssertionError(
                    f"{race.case}: {contestant.name} differs from {finishers[0].name} by {difference:.2g}"
                )
    return finishers


def _time(contestant: Contestant, device: torch.device, repeats: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        contestant.run()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def _peak_bytes(contestant: Contestant, device: torch.device) -> float:
    """The most memory that one run adds, results included. On the CPU it is resident memory, so Linux only."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        contestant.run()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return float("nan")

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # else the run reuses pages that are already counted
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    contestant.run()
    return high_water() - before
