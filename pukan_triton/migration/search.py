"""The fewest centres, and a domain and scale, at which a converted model matches the original."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..bases import BASES
from ..fitting import least_squares
from ..grid import Grid
from .converted import ConvertedLayer
from .readings import Reading

_LADDER = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SCALES = (1.0, 1.25, 1.5, 2.0)  # times the basis's lowest
_MARGINS = (0.1, 0.5, torch.inf)  # how far the domain goes beyond the activations, as a share of their range


@dataclass
class Job:
    """One layer's conversion."""

    name: str
    reading: Reading
    new: ConvertedLayer
    coefficients: Tensor  # the original's, with any factor that was folded in
    samples: Tensor | None = None  # (I, N), sorted: what its basis received


class Choice(NamedTuple):
    centres: int
    margin: float | None  # None keeps the original's spacing and scale, and adds centres at both ends
    scale: float


def search(jobs: list[Job], error: Callable[[], float], tolerance: float, centres: int | None) -> None:
    """Leave the jobs' layers fitted at the best choice. Raises if that misses the tolerance."""
    own_centres = max(job.coefficients.shape[2] for job in jobs)
    can_align = all(job.reading.grid for job in jobs)
    errors: dict[Choice, float] = {}

    def best_at(count: int) -> Choice:
        choices = [Choice(count, margin, scale) for margin in _MARGINS for scale in _SCALES]
        if count > 32 and errors:  # fits are costly here, so keep each margin's best scale so far
            ranked = sorted(errors, key=errors.__getitem__)
            choices = [next(c for c in ranked if c.margin == margin)._replace(centres=count) for margin in _MARGINS]
        if can_align and own_centres <= count <= own_centres + 8:
            choices.append(Choice(count, None, 1.0))
        for choice in choices:
            _fit(jobs, choice)
            errors[choice] = error()
        return min(choices, key=errors.__getitem__)

    aligned = range(own_centres, own_centres + 9, 2) if can_align else ()
    failed, best = 1, None
    for count in [centres] if centres else sorted({*_LADDER, *aligned}):
        if errors[choice := best_at(count)] <= tolerance:
            best = choice
            break
        failed = count
    if best is None:
        closest = min(errors, key=errors.__getitem__)
        raise ValueError(
            f"convert reached an output error of {errors[closest]:.1e} at best, with {closest.centres} centres; "
            f"the tolerance is {tolerance:g}. Raise the tolerance, give more examples or a larger num_centers, "
            "or use accelerate, which is exact"
        )
    while not centres and best.centres - failed > 1:
        choice = best_at((failed + best.centres) // 2)
        failed, best = (failed, choice) if errors[choice] <= tolerance else (choice.centres, best)
    _fit(jobs, best)


def _fit(jobs: list[Job], choice: Choice) -> None:
    for job in jobs:
        own = job.reading.grid
        if choice.margin is None and own is not None:
            grid = least_squares.aligned(own, choice.centres)
            lo, hi = (bound.expand(job.new.in_features) for bound in grid.bounds())
        else:
            lo, hi = _domain(job, choice.margin or 0.0)
            scale = choice.scale * BASES[job.new.basis].lowest_scale
            grid = Grid.create(len(lo), choice.centres, job.new.basis, scale, torch.stack([lo, hi], 1))
        job.new.replace_grid(
            grid, least_squares.refit(job.coefficients, job.reading.features, grid, (lo, hi), job.samples)
        )


def _domain(job: Job, margin: float) -> tuple[Tensor, Tensor]:
    """The activations' range with a margin, within the original's support. A column that shows no range gets it all."""
    lo, hi = job.reading.support()
    if job.samples is None:
        return lo, hi
    least, most = job.samples[:, 0].double(), job.samples[:, -1].double()
    least, most = (least - margin * (most - least)).maximum(lo), (most + margin * (most - least)).minimum(hi)
    usable = most - least > 1e-3 * (hi - lo)
    return least.where(usable, lo), most.where(usable, hi)
