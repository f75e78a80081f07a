"""Sums that were split to fill the chip. One launch adds up several, such as a network's weight gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .kernels import add_parts
from .launcher import Launcher

PARTS, ELEMENTS = 16, 128  # of a tile
MOST_SUMS, MOST_SUMMANDS = 16, 2**20
Sum = tuple[Any, Any]  # the summands and their total: the same tensor if the sum was not split, or None twice


def split(total: Tensor | None, parts: int) -> Sum:
    """Room for the parts of a new, contiguous total."""
    return total if parts == 1 or total is None else total.new_empty(parts, total.numel(), dtype=torch.float32), total


def fill_a_launch(sums: Sequence[Sum]) -> bool:
    """Whether no more should wait. Each sum lengthens the kernel, and holds its summands' memory."""
    held = sum([summands.numel() for summands, total in sums if summands is not total])
    return len(sums) >= MOST_SUMS or held >= MOST_SUMMANDS


def add_up(sums: Sequence[Sum]) -> None:
    columns, programs = [], 0
    for summands, total in sums:
        if summands is not total:
            parts, size = summands.shape
            # Triton would compile again whenever a number in a tuple is a multiple of 16, so these travel as odd ones.
            columns.append((summands, total, 2 * parts + 1, 2 * size + 1))
            programs += -(-size // ELEMENTS)
    if columns:
        _, totals, _, _ = arguments = tuple(zip(*columns, strict=True))
        _launcher(totals[0].device).launch(programs, arguments, tuple([total.dtype for total in totals]))


@functools.cache
def _launcher(device: torch.device) -> Launcher:
    return Launcher(add_parts, device, (PARTS, ELEMENTS))
