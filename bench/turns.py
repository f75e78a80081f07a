"""Make the most of a short visit to a GPU, where compiling on the CPU takes far longer than timing."""

import contextlib
import multiprocessing
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

LONGEST_REHEARSAL = 60  # seconds
Job = Callable[[bool], Any]  # takes whether this is only the rehearsal


def in_turns(jobs: Sequence[Job], seconds: float) -> Iterator[tuple[int, Any]]:
    """Several processes rehearse the jobs side by side, which compiles them. Then each has the machine to itself.

    Yields each job's index and its result, or a RuntimeError if it failed. Jobs that do not fit the time are left out.
    """
    context, count = multiprocessing.get_context("spawn"), min(os.cpu_count() or 1, 16, len(jobs))
    deadline, results = time.time() + seconds, context.Queue()
    shared = context.Value("i", 0), context.Barrier(count), context.Lock(), results
    workers = [context.Process(target=_work, args=(jobs, deadline - 0.4 * seconds, *shared)) for _ in range(count)]
    for worker in workers:
        worker.start()
    try:
        for _ in workers:  # each ends its results with None
            yield from iter(lambda: results.get(timeout=max(0, deadline - time.time())), None)
    except queue.Empty:
        return
    finally:
        for worker in workers:
            worker.kill()


def _work(jobs: Sequence[Job], last_start: float, taken: Any, all_rehearsed: Any, turn: Any, results: Any) -> None:
    def outcome(index: int, is_rehearsal: bool) -> Any:
        try:
            return jobs[index](is_rehearsal)
        except Exception:
            return RuntimeError(traceback.format_exc())
        finally:
            torch.cuda.empty_cache()

    own = []
    while time.time() < last_start:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(jobs):
            break
        own.append(index)
        outcome(index, True)  # it may fail for want of memory that the others hold, and a real fault will recur
    with contextlib.suppress(threading.BrokenBarrierError):  # a process that hangs or dies costs only its own jobs
        all_rehearsed.wait(max(0, last_start - time.time()) + LONGEST_REHEARSAL)
    with turn:
        for index in own:
            results.put((index, outcome(index, False)))
    results.put(None)
