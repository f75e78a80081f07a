"""`fit` and `solve`, and the Jacobian behind them."""

import copy

import numpy as np
import pandas
import pytest
import torch
from torch import nn, pi

from bench.fitting import problems, races
from pukan_triton import PUKAN, PUKANLayer, derivatives, fit, ops, solve
from pukan_triton.training import jacobian, run
from pukan_triton.training.conditions import Condition
from pukan_triton.training.marquardt import Marquardt

QUIET = {"progress": False}


def target(x):
    return torch.exp(torch.sin(pi * x[:, :1]) + x[:, 1:2] ** 2)


def points(rows, inputs=2, dtype=torch.float32):
    return torch.rand(rows, inputs, dtype=dtype) * 2 - 1


def error(model, function, x):
    """The worst output's, relative to its spread."""
    y = function(x.double())
    return float(((model(x).detach() - y).square().mean(0).sqrt() / y.std(0)).max())


# The Jacobian


class Wrapped(nn.Module):
    """Linear layers around a KAN, a hard constraint, and parameters that have no factors."""

    def __init__(self, **keywords):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 2)
        self.kan = PUKAN([3, 2, 3], 5, domain=(-2, 2), base_activation=nn.SiLU(), bias=True, **keywords)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.gain * x[..., :1] * self.head(self.kan(self.norm(self.embed(x))))


def nested(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x, create_graph=True)
    return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0] * slope


def swept(model, x):
    u = derivatives(model, x)
    return u.laplacian + u.value * u.gradient[..., 0]


RESIDUALS = {
    "values": lambda model, x: model(x),
    "derivatives": swept,
    "nested autograd": nested,
    "two calls": lambda model, x: model(x) - model(-x) ** 2,
    "one call on two batches": lambda model, x: torch.mul(*model(torch.cat([x, -x])).chunk(2)),
    "several rows for each point": lambda model, x: model(torch.stack([x, -x, x / 2], 1)).prod(1),
    "mixed rows": lambda model, x: model(x) - model(x).roll(1, 0) / 2,
}


def check_jacobian(model, residuals):
    parameters = list(model.parameters())
    linearisation = jacobian.Linearisation(residuals, parameters)
    blocks = linearisation.blocks(residuals)
    rows = [
        torch.autograd.grad(r, parameters, retain_graph=True, materialize_grads=True) for r in jacobian.flat(residuals)
    ]
    for parameter, expected in zip(parameters, zip(*rows, strict=True), strict=True):
        expected = torch.stack(expected).reshape(len(rows), -1)
        got = blocks[parameter].dense() if parameter in blocks else 0 * expected
        torch.testing.assert_close(got, expected.double(), rtol=1e-4, atol=1e-4 * float(expected.abs().max()))
    return linearisation


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", RESIDUALS)
def test_the_jacobian_is_autograds_and_comes_from_factors(name, backend):
    model = Wrapped(backend=backend).double()
    with ops.layer_by_layer():
        residuals = [RESIDUALS[name](model, points(rows, dtype=torch.float64)) for rows in (5, 3)]
    linearisation = check_jacobian(model, residuals)
    if name != "mixed rows":
        matrices = {parameter for parameter in model.parameters() if parameter.dim() > 1}
        if name == "derivatives":  # the points' slopes reach the first matrix once for all rows
            matrices.remove(model.embed.weight)
        assert matrices <= set(linearisation.interleaved)


def test_fit_gets_factors_from_a_stock_network():
    model = PUKAN([2, 3, 1], domain=(-1, 1), base_activation=nn.SiLU(), bias=True, init="fan_in")
    conditions = [Condition(points(9), lambda model, x: model(x))]
    marquardt = Marquardt(model, conditions)
    assert not marquardt.linearisation.loose and set(marquardt.linearised(conditions).blocks) == set(model.parameters())


def test_each_back_end_gives_factors(backend, device):
    model = PUKANLayer(1, 1, 3, domain=(-1, 1), backend=backend, device=device)
    assert not check_jacobian(model, [swept(model, points(2, 1).to(device))]).loose


@pytest.mark.parametrize("rows", [7, 450])
def test_both_forms_of_the_normal_equations_give_the_damped_step(rows):
    blocks = [jacobian.Block(torch.randn(rows, c, 10).double(), torch.randn(rows, c, 15).double()) for c in (1, 2)]
    equations, residual = jacobian.NormalEquations(blocks), torch.randn(rows).double()
    matrix = torch.cat([block.dense() for block in blocks], 1)
    assert equations.by_rows == (rows == 7) and equations.factorise(0.5)
    expected = torch.linalg.solve(matrix.T @ matrix + 0.5 * torch.eye(300), -matrix.T @ residual)
    torch.testing.assert_close(equations.step(residual), (expected, matrix @ expected))


# fit


def test_a_default_network_reaches_five_digits_and_keeps_its_domain():
    model, x = PUKAN([2, 5, 1]), points(600)
    history = fit(model, x, target(x), steps=40, **QUIET)
    assert len(history) == 41 and history.stopped == "budget" and history.kept.error < 1e-5 and model.training
    domain = model.layers[0].domain
    model(5 * x)
    assert error(model, target, points(500)) < 5e-5 and model.layers[0].domain == domain


@pytest.mark.parametrize(("sizes", "offsets"), [((1e-7, 1e7), (0, 0)), ((100, 1), (101325, 0))])
def test_each_output_is_fitted_whatever_its_units(sizes, offsets):
    def both(x):
        x = (x - 5e3) / 1e3
        return torch.cat([target(x), x.prod(1, keepdim=True)], 1) * torch.tensor(sizes) + torch.tensor(offsets)

    model, x = PUKAN([2, 4, 2], 14), 5e3 + 1e3 * points(400)
    fit(model, x, both(x), steps=30, **QUIET)
    assert error(model, both, 5e3 + 950 * points(300)) < 2e-3


def test_data_in_a_corner_of_the_unit_interval_get_the_whole_grid_and_later_data_outside_it_are_refused():
    model, x = PUKAN([1, 1]), 0.1 * torch.rand(200, 1)
    model(x)  # a training call, after which the domain is (0, 1) for the time being
    assert fit(model, x, torch.sin(100 * x), steps=20, **QUIET).kept.error < 1e-4
    with pytest.raises(ValueError, match=r"columns \[0\] of x lies outside"):
        fit(model, 10 * x, x, **QUIET)


def test_a_wrapped_network_trains_and_frozen_parameters_stay():
    model = nn.Sequential(
        nn.Linear(2, 2), PUKANLayer(2, 3, 10, base_activation=nn.SiLU()), nn.Dropout(), nn.Linear(3, 1)
    )
    model[0].bias.requires_grad_(False)
    frozen, x = model[0].bias.clone(), points(300)

    def wave(x):
        return 1e4 * torch.sin(x[:, :1] + 2 * x[:, 1:])

    fit(model, x, wave(x), steps=40, **QUIET)
    assert error(model.eval(), wave, 0.9 * points(300)) < 1e-3 and torch.equal(model[0].bias, frozen)


def test_arrays_frames_and_flat_targets_give_the_same_weights_under_a_seed():
    x, weights = points(100), []
    y = target(x)
    for data in ((x, y), (x.numpy(), y.numpy()[:, 0]), (pandas.DataFrame(x.numpy()), pandas.Series(y.numpy()[:, 0]))):
        torch.manual_seed(1)
        model = PUKAN([2, 2, 1], 6)
        with torch.inference_mode(len(weights) == 1), torch.autocast("cpu", enabled=len(weights) == 2):
            fit(model, *data, steps=12, **QUIET)
        weights.append(model.layers[0].weight)
    assert torch.equal(weights[0], weights[1]) and torch.equal(weights[0], weights[2])


def test_noise_is_not_fitted():
    model, x = PUKAN([2, 5, 1]), points(300)
    history = fit(model, x, target(x) + 0.2 * torch.randn(300, 1), **QUIET)
    assert history.stopped == "converged" and error(model, target, points(500)) * target(x).std() < 0.12


def test_a_stuck_start_is_left_behind():
    stuck, x = PUKAN([2, 1, 1], 12, domain=(-1, 1)), points(200)
    nn.init.constant_(stuck.layers[0].weight, 50)  # far outside the next domain, where nothing has a slope
    for restarts, is_fitted in ((0, False), (3, True)):
        fit(model := copy.deepcopy(stuck), x, target(x), steps=60, restarts=restarts, **QUIET)
        assert (error(model, target, x) < 0.01) == is_fitted


def test_a_second_call_goes_on_from_the_first():
    model, x = PUKAN([2, 3, 1]), points(400)
    first, second = (fit(model, x, target(x), steps=12, **QUIET) for _ in range(2))
    assert second[0].error < 2 * first.kept.error and second.kept.error < first.kept.error / 3


def test_the_held_out_rows_are_learned_at_the_end():
    model, x = PUKAN([2, 6, 6, 1], 10), points(60)
    history = fit(model, x, target(x), steps=30, restarts=0, **QUIET)
    assert history.kept.validation is None
    assert error(model, target, x) < min(step.validation for step in history[:-2]) / 10


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
def test_the_best_weights_survive_an_interruption(exception, monkeypatch):
    model, x, step, taken = PUKAN([2, 2, 1], 10), points(200), Marquardt.step, []

    def spoil_the_ninth(self, conditions):
        if len(taken) == 8:
            nn.init.normal_(model.layers[1].weight)
            raise exception
        moved = step(self, conditions)
        taken.append(model(x).detach())
        return moved

    monkeypatch.setattr(Marquardt, "step", spoil_the_ninth)
    if exception is KeyboardInterrupt:
        assert fit(model, x, target(x), validation=None, **QUIET).stopped == "interrupted"
    else:
        with pytest.raises(exception):
            fit(model, x, target(x), validation=None, **QUIET)
    assert torch.equal(model(x), taken[-1])


def test_seconds_end_a_run_and_progress_is_shown(monkeypatch, capsys):
    taken, step = [], Marquardt.step  # on this clock, each step takes two seconds
    monkeypatch.setattr(Marquardt, "step", lambda self, own: taken.append(own) or step(self, own))
    monkeypatch.setattr("pukan_triton.training.history.clock", lambda: 2 * len(taken))
    history = fit(PUKAN([2, 2, 1], 6), x := points(100), target(x), seconds=30)
    assert history.stopped == "budget" and 26 <= history[-1].seconds <= 30
    assert "error" in capsys.readouterr().err and "budget" in repr(history)


def test_a_large_table_bounds_the_jacobian_and_goes_on_with_adam(monkeypatch):
    monkeypatch.setattr(run, "affordable_rows", lambda blocks: 400)
    rows, step = [], Marquardt.step
    monkeypatch.setattr(Marquardt, "step", lambda self, own: rows.append(len(own[0].points)) or step(self, own))
    model, x = PUKAN([2, 2, 1], 10), points(20_000)
    history = fit(model, x, target(x) + 0.5 * torch.randn(len(x), 1), steps=40, **QUIET)
    assert max(rows) <= 400 and history.kept.method == "Adam" and error(model, target, points(500)) < 0.06


def test_weights_without_factors_are_trained_by_adam():
    model, x = PUKAN([2, 8, 1]), points(300)
    nn.utils.parametrizations.weight_norm(model.layers[0])
    history = fit(model, x, 1e5 * target(x), steps=6, **QUIET)
    assert history[1].method == "Adam" and error(model, lambda x: 1e5 * target(x), x) < 0.05


def test_bad_data_are_named_and_the_model_is_untouched():
    model, x, y = PUKAN([2, 3, 1]), points(50), torch.rand(50)
    before, spoilt = copy.deepcopy(model.state_dict()), x.clone()
    spoilt[3, 1], spoilt[17, 0] = torch.nan, torch.inf
    for arguments, keywords, words in [
        ((spoilt, y), {}, r"x has NaN or infinite values in rows \[3, 17\]"),
        ((x, spoilt[:, 1]), {}, r"y has NaN .* \[3\]"),
        ((x, y[:40]), {}, r"\(50, 2\) and y \(40, 1\)"),
        ((x, x), {}, r"\(50, 2\), but the model's output has \(50, 1\)"),
        ((points(50, 3), y), {}, r"\(50, 3\).* the layer takes \(\*, 2\)"),
        ((x[:0], y[:0]), {}, "at least one row"),
        ((x, np.array(["a"] * 50)), {}, "y must be .* of numbers"),
        ((x, 1e9 + y.double()), {}, "varies too little for torch.float32"),
        ((1.7e9 + 200 * x.double(), y), {}, "x varies too little for torch.float32"),
        ((x, y), {"validation": (spoilt, y)}, "validation x has NaN"),
        ((x, y), {"validation": 1.5}, "validation must be"),
        ((x, y), {"seconds": -1}, "seconds"),
        ((x, y), {"steps": 2.5}, "steps"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            fit(model, *arguments, **keywords, **QUIET)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(TypeError, match="model.float"):
        fit(copy.deepcopy(model).bfloat16(), x, y)
    with pytest.raises(ValueError, match="requires a gradient"):
        fit(model.requires_grad_(False), x, y)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_and_a_constant_target_are_fitted(rows):
    model, x = PUKAN([2, 2, 1], 5), points(rows)
    fit(model, x, [7.0] * rows, steps=10, **QUIET)
    torch.testing.assert_close(model(x), torch.full((rows, 1), 7.0))


# solve


def poisson(size=1.0, factor=1.0):
    """-Δu = f on (0, 1) × (0, 3), with the boundary first."""

    def exact(x):
        return size * (2 + torch.sin(pi * x[:, :1]) * torch.cos(x[:, 1:]))

    def equation(model, x):
        return factor * (derivatives(model, x).laplacian + (pi**2 + 1) * (exact(x) - 2 * size))

    sides, box = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.linspace(0, 1, 25)), torch.tensor([1, 3])
    boundary = torch.cat([sides, sides.flip(1)]) * box
    values = exact(boundary)
    return exact, [(boundary, lambda model, x: model(x) - values), (torch.rand(300, 2) * box, equation)]


@pytest.mark.parametrize(("size", "factor"), [(1, 1), (1e5, 1e-9), (1e-5, 1e6)])
def test_a_pde_is_solved_whatever_the_units(size, factor):
    model, (exact, conditions) = PUKAN([2, 4, 1], 14, scale=2), poisson(size, factor)
    solve(model, conditions, steps=35, **QUIET)
    assert error(model, exact, torch.rand(300, 2) * torch.tensor([1, 3])) < 5e-4


def test_an_unknown_coefficient_is_found_from_noisy_measurements():
    model = PUKAN([1, 1], scale=2)
    model.rate = nn.Parameter(torch.tensor(0.0))
    t = torch.linspace(0, 2, 200).unsqueeze(1)
    measured = torch.exp(-1.7 * t) + 0.01 * torch.randn_like(t)

    def decay(model, t):
        u = model(t)
        return torch.autograd.grad(u.sum(), t, create_graph=True)[0] + model.rate * u

    conditions = [(t.clone().requires_grad_(), decay), (t[::2], lambda model, t: model(t) - measured[::2])]
    history = solve(model, conditions, validation=[(t[1::2], lambda model, t: model(t) - measured[1::2])], **QUIET)
    assert model.rate.item() == pytest.approx(1.7, abs=0.03) and history.kept.validation < 0.012


@pytest.mark.parametrize(("balance", "expected"), [(False, 0.9), (True, 0.5)])
def test_a_condition_counts_by_its_mean_square(balance, expected):
    model, x = PUKAN([1, 1], 4), torch.full((30, 1), 0.5)
    conditions = [(x, lambda model, x: model(x)), (x[:2], lambda model, x: 3 * (model(x) - 1))]
    solve(model, conditions, steps=20, balance=balance, **QUIET)
    assert model(x[:1]).item() == pytest.approx(expected, abs=1e-3)


def test_the_error_of_balanced_conditions_is_their_plain_rms():
    model, x = PUKAN([1, 1], 4), torch.rand(30, 1)
    history = solve(model, [(x, lambda model, x: 1e3 * (model(x) - torch.sin(9 * x)))], steps=5, **QUIET)
    assert history.kept.error == pytest.approx(1e3 * (model(x) - torch.sin(9 * x)).square().mean().sqrt().item(), 1e-3)


def test_a_float64_column_that_is_constant_but_for_rounding_is_accepted():
    x = np.stack([np.linspace(0, 1, 30), 0.1 * (1 + 1e-15 * np.arange(30))], 1)
    assert fit(PUKAN([2, 1]), x, x[:, 0], steps=3, **QUIET).kept.error < 0.05


def test_bad_conditions_are_named():
    model, x = PUKAN([2, 1]), torch.rand(30, 2)
    good, spoilt = (x, lambda model, x: model(x)), x.clone()
    spoilt[4] = -1
    for conditions, words in [
        ([], "at least one condition"),
        ([good, x], "condition 1 must be a pair"),
        ([good, (spoilt.log(), good[1])], r"points of condition 1 has NaN .* \[4\]"),
        ([(spoilt, lambda model, x: model(x) + x.log())], r"residual of condition 0 has NaN .* \[4\]"),
        ([(x, lambda model, x: model(x).square().mean())], r"a row for each of its 30 points; got \(\)"),
        ([(x, lambda model, x: model(x) - x[:, 0])], r"\(30, 30\)"),
        ([good, (x, lambda model, x: model(x).detach())], "condition 1 does not depend"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            solve(model, conditions, **QUIET)


def test_the_benchmark_times_a_peer_once_and_tells_a_right_formula_from_a_close_one(tmp_path, monkeypatch):
    problem = problems.Problem(problems.function("x0**2"), [(0, 1)], hidden=(), seconds=0.05)
    monkeypatch.setattr(races, "UNTUNED", {"square": problem})
    first, second = (races.untuned(range(1), tmp_path)[1] for _ in range(2))
    assert first[:3] == second[:3] and len(list(tmp_path.glob("*/*.json"))) == 1
    runs = [(1, "x0**2"), (2, "x0**2.001"), (3, "nan"), (4, None)]
    assert races.tally(problem, runs) == ["1 of 4", "2", "2.5"]
