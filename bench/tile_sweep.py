"""Time each kernel's few candidate tiles and both routes, and print the winners in the form that tiles.py takes.

`python -m bench.gpu_check --sweep` runs the trials.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pukan_triton.back_ends import triton as backend
from pukan_triton.back_ends.protocol import PLAIN, Wanted
from pukan_triton.back_ends.triton import launch, tiles, variants
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid

from .measure import Contestant, Race, measure
from .races import Shape

ROWS = 2**18
MARGIN = 1.03  # a tile has to beat the present one by more than the noise
NEVER = 2**24  # as a threshold
FOR_X, FOR_WEIGHT, FOR_BOTH = Wanted(True, False, False), Wanted(False, True, False), Wanted(True, True, False)
CALLS = {"forward": (None,), "input_grad": (FOR_X,), "weight_grad": (FOR_WEIGHT,), "both": (FOR_BOTH,)}
STEP = (None, FOR_BOTH)
SHIPPED = {name: getattr(tiles, name) for name in ("table_for", "FUSED_OUTPUTS", "PACK_FROM_ROWS")}


class Trial(NamedTuple):
    """Several ways to make the same calls. Each way is a change to the settings in tiles.py."""

    subject: Any  # a row of the table of tiles, an entry of FUSED_OUTPUTS, or a threshold's name
    size: int  # the outputs or the rows at which it is tried
    shape: Shape
    precision: str
    calls: tuple[Wanted | None, ...]  # None is the forward call
    ways: dict[Any, dict[str, Any]]


def candidates(table: tiles.Table, row: tuple[str, str, str], column: int) -> list[tiles.Tile | None]:
    """The present tile, and then its neighbours."""
    kernel, _, length = row
    present, most = table[row][column], tiles.SHORT_GRID if length == "short" else 24
    if kernel == "both":
        return list(dict.fromkeys([present, None, tiles.Tile(64, tiles.WIDTHS[column], most)]))
    assert present is not None
    fewest_rows = 32 if kernel == "weight_grad" else 64
    neighbours = [
        present._replace(rows=fewest_rows if present.rows > fewest_rows else 2 * fewest_rows),
        present._replace(centres=most if present.centres < most else most // 2),
        present._replace(outputs=tiles.WIDTHS[column]),
        present._replace(stages=4 if present.stages < 4 else 3),
    ]
    return list(dict.fromkeys([present, *neighbours]))


def trials(chip: tiles.Card, rows: int) -> Iterator[Trial]:
    table = tiles.table_for(chip)
    for row, (column, width) in itertools.product(table, enumerate(tiles.WIDTHS)):
        kernel, precision, length = row
        ways = {tile: _with_tile(table, row, tile) for tile in candidates(table, row, column)}
        shape = Shape(rows, 64, width, tiles.SHORT_GRID if length == "short" else 20)
        yield Trial(row, width, shape, precision, CALLS[kernel], ways)

    routes = {"fused": _fused_up_to(NEVER), "wide": _fused_up_to(0)}
    kinds = [("half", rows // 8), ("tf32", rows // 8), ("float32", rows // 8), ("float32", tiles.FEW_ROWS // 4)]
    for entry, (precision, count) in {tiles.route_key(kind[1], kind[0], chip): kind for kind in kinds}.items():
        for outputs in (32, 64, 128, 256, 512, 1024):
            yield Trial(entry, outputs, Shape(count, 256, outputs, 8), precision, STEP, routes)
    layouts = {"packed": {"PACK_FROM_ROWS": 0}, "as it lies": {"PACK_FROM_ROWS": 2**62}}
    for count in (128, 256, 512, 1024, 2048, 4096, 8192, 16384):
        yield Trial("FEW_ROWS", count, Shape(count, 256, 512, 8), "float32", STEP, routes)
        yield Trial("PACK_FROM_ROWS", count, Shape(count, 64, 64, 20), "half", STEP, layouts)


def _with_tile(table: tiles.Table, row: tuple[str, str, str], tile: tiles.Tile | None) -> dict[str, Any]:
    changed = {**table, row: (tile,) * len(tiles.WIDTHS)}
    return {"table_for": lambda chip: changed, **_fused_up_to(NEVER)}


def _fused_up_to(outputs: int) -> dict[str, Any]:
    return {"FUSED_OUTPUTS": dict.fromkeys(tiles.FUSED_OUTPUTS, outputs)}


def seconds_of(trial: Trial, device: torch.device, seconds: float) -> dict[Any, float]:
    """Each way's time. They must agree in their values. A new tile that had to step down is left out."""
    rows, inputs, outputs, centres = trial.shape
    torch.backends.cuda.matmul.fp32_precision = "tf32" if trial.precision == "tf32" else "ieee"
    factory: dict[str, Any] = {"device": device, "dtype": torch.bfloat16 if trial.precision == "half" else None}
    x, weight = torch.rand(rows, inputs, **factory), torch.randn(outputs, inputs, centres, **factory)
    v, grid = torch.randn(rows, outputs, **factory), table_of(Grid.create(inputs, centres), inputs, weight)

    def run(changes: dict[str, Any], own_launches: dict) -> list[Tensor]:
        launch._launches = own_launches
        vars(tiles).update(SHIPPED, **changes)
        if not own_launches:
            variants.variants.cache_clear()
        results: list[Any] = []
        for wanted in trial.calls:
            if wanted is None:
                results.append(backend.forward(x, weight, None, grid, PLAIN))
            else:
                results += backend.gradients(x, weight, None, v, grid, PLAIN, wanted)
        return [result for result in results if result is not None]

    launches: dict[Any, dict] = {way: {} for way in trial.ways}
    contestants = [
        Contestant(str(way), "ours", functools.partial(run, changes, launches[way]))
        for way, changes in trial.ways.items()
    ]
    tolerance = {"half": 3e-2, "tf32": 5e-3, "float32": 1e-4}[trial.precision]
    try:
        records = measure(Race("sweep", f"{trial.subject}: {trial.shape}", "", contestants, tolerance), device, seconds)
    finally:
        vars(tiles).update(SHIPPED)
        variants.variants.cache_clear()
        launch._launches = {}
    times = {way: record["ms"] / 1e3 for way, record in zip(trial.ways, records, strict=True)}
    for way in list(times)[1:]:
        if isinstance(way, tiles.Tile) and any(step for step, _ in launches[way].values()):
            del times[way]
    return times


def settings_from(chip: tiles.Card, results: list[tuple[Trial, dict[Any, float]]]) -> str:
    """Python for tiles.py. What was not tried keeps its present value."""
    table = {row: list(entries) for row, entries in tiles.table_for(chip).items()}
    fused_outputs = dict(tiles.FUSED_OUTPUTS)
    wins: dict[str, dict[int, bool]] = {}  # whether the first way won, by subject and size
    for trial, times in results:
        first, best = next(iter(times)), min(times, key=times.__getitem__)
        if trial.subject not in table:
            wins.setdefault(trial.subject, {})[trial.size] = best == first
        elif times[first] > MARGIN * times[best]:
            table[trial.subject][tiles.WIDTHS.index(trial.size)] = best
    for entry in fused_outputs.keys() & wins.keys():
        won = [size for size, has_won in wins[entry].items() if has_won]
        fused_outputs[entry] = NEVER if max(wins[entry]) in won else max(won, default=tiles.WIDTHS[0])
    lines = [("HOPPER_TILES" if chip.is_hopper else "OTHER_TILES") + ": Table = {"]
    for row, entries in table.items():
        lines.append(f"    {row}: ({', '.join(f'T{tuple(tile)}' if tile else 'None' for tile in entries)}),")
    lines += ["}", f"FUSED_OUTPUTS = {fused_outputs}"]
    for name in ("FEW_ROWS", "PACK_FROM_ROWS"):  # from twice the most rows at which the other way won
        lost = [size for size, has_won in wins.get(name, {}).items() if not has_won]
        lines.append(f"{name} = {2 * max(lost, default=0) if name in wins else getattr(tiles, name)}")
    return "\n".join(lines).replace("'", '"')


def timed(trial: Trial, device: torch.device, is_rehearsal: bool) -> dict[Any, float]:
    return seconds_of(trial, device, 0 if is_rehearsal else 0.1)


def as_comment(trial: Trial, times: dict[Any, float]) -> str:
    shown = [f"{tuple(way) if isinstance(way, tuple) else way} {1e6 * time:.0f} µs" for way, time in times.items()]
    return f"# {trial.subject} at {trial.shape}: {', '.join(shown)}"
