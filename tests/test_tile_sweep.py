"""The sweep that tunes the Triton kernels. Without a GPU its times mean nothing, so the choice gets made-up ones."""

import pytest

from bench import tile_sweep
from bench.races import Shape
from pukan_triton.back_ends.triton import tiles

CARDS = {"HOPPER_TILES": tiles.nvidia_card((9, 0), 132, 2**18), "OTHER_TILES": tiles.nvidia_card((8, 0), 108, 2**17)}


@pytest.mark.parametrize("name", CARDS)
def test_the_winners_are_printed_as_python_for_tiles_py(name):
    row, trials = ("forward", "half", "long"), list(tile_sweep.trials(CARDS[name], 2**18))

    def seconds(trial, way):
        if isinstance(way, str):  # the routes, and the layouts, cross over
            return {"fused": 1, "packed": 1, "wide": 300 / trial.size, "as it lies": trial.size / 600}[way]
        return 0.5 if (trial.subject, trial.size) == (row, 32) and way.stages == 4 else 1

    results, found = [(trial, {way: seconds(trial, way) for way in trial.ways}) for trial in trials], {}
    exec(tile_sweep.settings_from(CARDS[name], results), dict(vars(tiles)), found)
    first, second, *rest = (present := tiles.table_for(CARDS[name]))[row]
    assert found[name] == present | {row: (first, second._replace(stages=4), *rest)}
    assert found["FUSED_OUTPUTS"] == dict.fromkeys(tiles.FUSED_OUTPUTS, 256) | {"float32, other cards": 32}
    assert found["PACK_FROM_ROWS"] == 1024


@pytest.mark.parametrize("backend", ["triton"])
def test_a_trial_runs_each_tile_and_leaves_the_settings_as_they_were(device, monkeypatch):
    trial, tile_for, used = next(tile_sweep.trials(tiles.card(device), 3)), tiles.tile_for, []
    monkeypatch.setattr(tiles, "tile_for", lambda *key: used.append(tile_for(*key)) or used[-1])
    times = tile_sweep.seconds_of(trial._replace(shape=Shape(3, 2, 2, 2)), device, 0)
    assert list(times) == used == list(trial.ways) and len(used) > 2
    assert {name: getattr(tiles, name) for name in tile_sweep.SHIPPED} == tile_sweep.SHIPPED
