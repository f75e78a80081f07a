"""The benchmark's own checks, and pytest-benchmark timings: `pytest tests/test_bench.py --benchmark-enable`."""

import json
import random
import sys
from functools import partial

import pytest
import torch

from bench import derivative_races, races, report, route_costs
from bench.measure import Contestant, Race, measure
from bench.paper import __main__ as paper
from bench.paper.experiments import Setup, Sweep
from pukan_triton.back_ends.native import costs
from pukan_triton.bases import BASES

CPU = torch.device("cpu")


def test_a_wrong_contestant_is_not_timed():
    contestants = [Contestant("a", "ours", lambda: [torch.ones(3)]), Contestant("b", "eager", lambda: [torch.zeros(3)])]
    with pytest.raises(AssertionError, match="b differs from a"):
        measure(Race("suite", "case", "task", contestants, 1e-3), CPU, 0)


@pytest.mark.parametrize("basis", BASES)
def test_the_baselines_compute_our_function(basis):
    settings = races.Settings(CPU, basis=basis, base_branch=True, compile=False)
    for race in races.layer_races("small", races.Shape(50, 3, 4, 9), settings):
        assert len(measure(race, CPU, 0)) == len(race.contestants)


HEATS = {
    "helmholtz": partial(derivative_races.helmholtz_races, "gaussian"),
    "wrapped": partial(derivative_races.wrapped_races, 3),
    "laplacian": partial(derivative_races.laplacian_races, 3),
    **{equation: partial(derivative_races.order_races, equation) for equation in ("KdV", "beam")},
    "transforms": derivative_races.transform_races,
    "network": lambda rows, settings: races.network_races(rows, [2, 3, 1], 5, settings),
    "branch": lambda rows, settings: races.branch_races("small", races.Shape(rows, 3, 4, 9), settings),
}


@pytest.mark.parametrize("name", HEATS)
def test_contestants_agree_and_are_reported(name, tmp_path):
    for race in HEATS[name](20, races.Settings(CPU, compile=False)):
        assert len(records := measure(race, CPU, 0)) == len(race.contestants)
    report.save(tmp_path / "run", report.environment(CPU), records)
    assert race.case in (tmp_path / "run.md").read_text()


def test_fitting_finds_the_prices_behind_made_up_times():
    draw = random.Random(0)
    timings = [timing for _ in range(12) for timing in route_costs.random_timings(draw, 8)]
    made_up = [(job, {way: costs.cost(job, way) for way in times}) for job, times in timings]
    prices = route_costs.fitted_prices(made_up)
    for job, times in made_up:
        way = min(times, key=times.get)
        work = costs.work(job, way)
        fitted = sum(price * work[name] for name, price in prices[costs.price_list(job, way)].items())
        assert fitted == pytest.approx(times[way], rel=0.05)  # prices are rounded to two digits


@pytest.mark.parametrize("name", ["paper", "pde"])
def test_layer_step(name, benchmark):
    (race,) = races.layer_races(name, races.SHAPES[name], races.Settings(CPU, compile=False, tasks=(races.TRAINING,)))
    ours, plain = race.contestants[:2]
    torch.testing.assert_close(benchmark(ours.run)[0], plain.run()[0])


def test_the_papers_experiments_resume(tmp_path, monkeypatch):
    sweep = Sweep("scale", "scale", tuple(Setup(scale=scale, samples=200, steps=60) for scale in (1, 2)))
    monkeypatch.setattr(paper, "sweeps", lambda quick: [sweep])
    monkeypatch.setattr(sys, "argv", ["paper", "--seeds", "1", "--workers", "1", "--out", str(tmp_path)])
    paper.main()
    log = tmp_path / "runs.json"
    first, *others = runs = json.loads(log.read_text())
    log.write_text(json.dumps({key: [9.0] * 60 for key in others}))
    paper.main()
    assert json.loads(log.read_text()) == {first: runs[first], **{key: [9.0] * 60 for key in others}}
    assert "Franke" in (tmp_path / "summary.md").read_text() and (tmp_path / "scale.png").exists()
