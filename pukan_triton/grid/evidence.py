"""What a layer's first training batches have shown of its inputs, in a fixed amount of memory."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import ranges
from .table import feature_dtype

_KEPT = 32  # the least and the greatest values that are kept of each input, so that outliers can be told across batches
_SPREADS = 5  # the standard deviations of a learned input that its domain reaches on each side
ROWS = 8 + 2 * _KEPT  # of the buffer


def least_room(inputs: int) -> float:
    """On each side of a learned input. The layer before is probably about as wide; `starts` says why that matters."""
    return math.sqrt(inputs) / 2


class Batch(NamedTuple):
    """One call's inputs, in float64 on the CPU. Each tensor has a column for each input."""

    rows: int
    lowest: Tensor  # in no order, and padded with infinities
    highest: Tensor
    medians: Tensor  # one for each rank that had rows

    @staticmethod
    def of(x: Tensor, learned: bool, group: Any) -> "Batch":
        """Rows that hold NaN or infinity are left out. With a process group, every rank gets the same result."""
        rows = x.detach().reshape(-1, x.shape[-1])
        rows = rows[rows.isfinite().all(1)].to(feature_dtype(x.dtype))
        summary = torch.full((2 + 2 * _KEPT, x.shape[-1]), math.inf, dtype=torch.float64, device="cpu")
        summary[0], summary[2 + _KEPT :] = len(rows), -math.inf
        if len(rows):
            low, high = _room_around(rows) if learned else _tails(rows)
            summary[1], summary[2 : 2 + len(low)], summary[-len(high) :] = rows.median(0).values, low, high
        counts, medians, lowest, highest = ranges.gathered(summary, x.device, group).split([1, 1, _KEPT, _KEPT], 1)
        return Batch(
            int(counts[:, 0, 0].sum()), lowest.flatten(0, 1), highest.flatten(0, 1), medians[counts[..., 0] > 0]
        )

    def lies_outside(self, lo: Tensor, hi: Tensor) -> Tensor:
        """For each input, whether most of some rank's rows do."""
        return ((self.medians < lo) | (self.medians > hi)).any(0)


def _tails(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A large batch has more outliers than are kept, so its own are taken out first."""
    least, most = ranges.robust_range(rows)
    low, high = ranges.tails(rows, min(len(rows), _KEPT))
    return (low, high) if len(rows) < 8 * _KEPT else (low.clamp(min=least), high.clamp(max=most))


def _room_around(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A learned input will drift, unless it is made to fill (0, 1), as by a sigmoid."""
    least, most = rows.aminmax()
    if least >= 0 and most <= 1 and most - least > 0.5:
        return _tails(rows)
    spread, mean = (moment.cpu().double() for moment in torch.std_mean(rows, 0, correction=0))
    reach = (_SPREADS * spread).clamp(min=least_room(rows.shape[1]))
    return (mean - reach).expand(_KEPT, -1), (mean + reach).expand(_KEPT, -1)


@dataclass
class Evidence:
    """It is stored in a buffer, so that DDP gives every rank the same however they began."""

    calls: int  # 0 once calls are no longer watched one by one
    rows: int
    quiet_calls: int  # since a batch last lay outside the range. After the watch, 1 if spot checks follow
    repeats: int  # of the first batch
    strays: Tensor  # for each input, the rows in the latest unbroken run of batches that lay outside the range
    first_median: Tensor
    domain: Tensor  # the lo and hi that it led to
    lowest: Tensor  # from the extreme inward
    highest: Tensor

    @staticmethod
    def blank(inputs: int) -> "Evidence":
        evidence = Evidence.read(torch.zeros(ROWS, inputs, device="cpu"))
        evidence.lowest, evidence.highest = evidence.lowest + math.inf, evidence.highest - math.inf
        return evidence

    @staticmethod
    def read(buffer: Tensor) -> "Evidence":
        _, strays, median, *rest = buffer.cpu().double().clone().split([4, 1, 1, 2, _KEPT, _KEPT])
        calls, rows, quiet_calls, repeats = Evidence.counts(buffer)
        return Evidence(calls, rows, quiet_calls, repeats, strays[0], median[0], *rest)

    @staticmethod
    def counts(buffer: Tensor) -> list[int]:
        """The first four fields alone."""
        return [int(count) if math.isfinite(count) else 0 for count in buffer[:4, 0].tolist()]

    def write(self, buffer: Tensor) -> None:
        counts = self.strays.new_tensor([[self.calls], [self.rows], [self.quiet_calls], [self.repeats]])
        parts = (self.strays, self.first_median, self.domain, self.lowest, self.highest)
        buffer.copy_(torch.vstack([counts.expand(-1, len(self.strays)), *parts]).to(buffer.dtype))

    def range(self) -> tuple[Tensor, Tensor]:
        count = min(_KEPT, ranges.tail_length(self.rows))
        return ranges.range_of_tails(self.lowest[:count], self.highest[:count])

    def add(self, batch: Batch) -> None:
        is_stray = batch.lies_outside(*self.range())
        self.strays = (self.strays + batch.rows) * is_stray
        self.quiet_calls = 0 if is_stray.any() else self.quiet_calls + 1
        if not self.calls:
            self.first_median = batch.medians[0]
        elif batch.rows > 1:
            self.repeats += torch.equal(self.first_median, batch.medians[0])
        self.calls, self.rows = self.calls + 1, self.rows + batch.rows
        self.lowest = torch.cat([self.lowest, batch.lowest]).topk(_KEPT, 0, largest=False).values
        self.highest = torch.cat([self.highest, batch.highest]).topk(_KEPT, 0).values
