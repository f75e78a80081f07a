"""With no keywords and no extra call, a network trains on ordinary data."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

from bench import defaults
from bench.stand_ins import stack
from examples import wave_equation
from pukan_triton import PUKAN, PUKANLayer, derivatives, fit
from pukan_triton.grid import choosing

from .accuracy import value_and_gradients

BUILDS = {"PUKAN": PUKAN, "lone layers": lambda widths: stack(PUKANLayer, widths)}
both_builds = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
RANGES = {
    "normal": lambda: torch.randn(500, 1),
    "(0, π)": lambda: math.pi * torch.rand(500, 1),
    "(5, 8)": lambda: 5 + 3 * torch.rand(500, 1),
}


def train(model, batches, rate=1e-2):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for x, y in batches:
        optimiser.zero_grad()
        (model(x) - y).square().mean().backward()
        optimiser.step()
    return model


def r_squared(model, x, y):
    return 1 - (model.eval()(x) - y).square().mean().item() / y.var().item()


@both_builds
@pytest.mark.parametrize("draw", RANGES.values(), ids=RANGES)
@pytest.mark.parametrize("compiled", [False, True])
def test_any_range_trains(build, draw, compiled):
    torch.compiler.reset()
    x, model = draw(), build([1, 8, 1])
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    train(model, [(x, torch.sin(3 * x))])
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, [(x, torch.sin(3 * x))] * 200)
    assert r_squared(model, x, torch.sin(3 * x)) > 0.99


@both_builds
@pytest.mark.parametrize(("lo", "width"), [(0, 1e-3), (-1e-9, 2e-9), (101325, 50), (-1e12, 3e12), (0, 255)])
@pytest.mark.parametrize("batch", [1, 32])
def test_any_units_train_on_any_batch_size(build, lo, width, batch):
    unit = torch.rand(1200 if batch == 1 else 9600, 2)
    x, y = lo + width * unit, torch.sin(3 * unit).prod(1, keepdim=True)
    model = train(build([2, 8, 1]), zip(x.split(batch), y.split(batch), strict=True), 3e-3)
    assert r_squared(model, x, y) > 0.95


@pytest.mark.parametrize(("rate", "seeds"), [(1e-3, 1), (1e-2, 5)])  # at 1e-2, rounding alone moves a run by points
@both_builds
def test_eight_layers_learn_the_digits(build, rate, seeds):
    setting = defaults.Setting("digits", 8, 32, rate)
    assert np.mean([defaults.score(build, setting, seed, steps=300) for seed in range(seeds)]) > 94


def test_inductor_chooses_the_domain_that_eager_mode_does():
    torch.compiler.reset()
    model, v = stack(PUKANLayer, [2, 3, 1]), torch.ones(50, 1)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True)
    for x in (5 + torch.rand(50, 2), 5 + 3 * torch.rand(50, 2)):
        torch.testing.assert_close(value_and_gradients(compiled, x, v), value_and_gradients(model, x, v))
    assert twin[0].domain == model[0].domain and model[0].grid.bounds()[1].min() > 7


def per_sample_gradients(model, x):
    return vmap(grad(lambda weights, row: functional_call(model, weights, row).sum()), (None, 1))(
        dict(model.named_parameters()), x.T
    )


WAYS_TO_TRAIN = {
    "derivatives": lambda model, x: derivatives(model, x).laplacian.sum().backward(),
    "points that need a gradient": lambda model, x: model(torch.cat(x.requires_grad_().split(1, 1), 1)),
    "checkpointing": lambda model, x: checkpoint(model, x, use_reentrant=False).sum().backward(),
    "checkpointing of points": lambda m, x: checkpoint(m, x.requires_grad_(), use_reentrant=False).sum().backward(),
    "torch.func": per_sample_gradients,
    "autocast": lambda model, x: torch.autocast("cpu")(model)(x),
    "a tensor subclass": lambda model, x: model(x.as_subclass(type("Tagged", (torch.Tensor,), {}))),
    "a row of NaN": lambda model, x: model(torch.cat([x, x[:1] * math.nan, x[:1] * math.inf])),
    "no rows first": lambda model, x: (model(x[:0]), model(x)),
}


@pytest.mark.parametrize("step", WAYS_TO_TRAIN.values(), ids=WAYS_TO_TRAIN)
def test_every_way_of_training_chooses_the_domain(step):
    model, x = PUKAN([2, 3, 1]), 5 + 3 * torch.rand(100, 2)
    step(model, x.clone())
    assert model.layers[0].domain == tuple(zip(x.amin(0).tolist(), x.amax(0).tolist(), strict=True))


@both_builds
def test_data_inside_the_unit_square_keep_the_papers_domain(build):
    x = 0.3 + 0.4 * torch.rand(200, 2)
    model = train(build([2, 3, 1]), [(rows, rows[:, :1]) for rows in (x[:1], *x.split(10))])
    assert next(m for m in model.modules() if isinstance(m, PUKANLayer)).domain == (0, 1)


@both_builds
@pytest.mark.parametrize(("middle", "reach"), [(1000, 10), (0, 0.01)])
@pytest.mark.parametrize("by_fit", [False, True])
def test_trial_calls_on_made_up_rows_leave_no_trace(build, middle, reach, by_fit):
    model, x = build([2, 3, 1]), middle + reach * (2 * torch.rand(20, 32, 2) - 1)
    model(torch.randn(64, 2)), model(torch.ones(2, 2))
    if by_fit:
        fit(model, x[0], x[0, :, 0], steps=0, progress=False)
    else:
        train(model, [(rows, rows[:, :1] - middle) for rows in x])
    domain = torch.tensor(next(layer for layer in model.modules() if isinstance(layer, PUKANLayer)).domain)
    torch.testing.assert_close((domain - middle) / reach, torch.tensor([[-1.0, 1.0]] * 2), atol=0.3, rtol=0)


def test_prediction_chooses_nothing():
    layer, x = PUKANLayer(2, 1), 5 + torch.rand(50, 2)
    for _ in range(100):
        with torch.no_grad():
            layer.train()(x)
        layer.eval()(x)
    layer.eval()(x), layer.features(x), layer.train().edges(x), torch.export.export(layer, (x,))
    assert not layer.domain_chosen


def by_hand(model, batches):
    for x, y in batches:
        gradients = torch.autograd.grad((model(x) - y).square().mean(), model.parameters())
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data -= 3e-3 * gradient.sign()


def train_compiled(model, batches):
    torch.compiler.reset()
    train(torch.compile(model, fullgraph=True, backend="aot_eager"), batches)


@pytest.mark.parametrize("loop", [train, by_hand, train_compiled])
@both_builds
def test_training_in_eval_mode_chooses_the_domain(build, loop):
    x, model = RANGES["(5, 8)"](), build([1, 8, 1]).eval()
    loop(model, [(x, torch.sin(3 * x))] * 200)
    assert r_squared(model, x, torch.sin(3 * x)) > 0.98


def test_training_in_eval_mode_sees_every_call_of_a_step_even_with_no_gradient():
    layer, x = PUKANLayer(1, 1, basis="cubic").eval(), 5 + torch.rand(50, 1)
    optimiser = torch.optim.Adam(layer.parameters())
    for _ in range(2):
        (layer(x) + layer(x + 3)).sum().backward()
        optimiser.step()
    assert layer.domain == pytest.approx((5, 9), abs=0.2)


@both_builds
def test_a_target_network_that_gets_no_buffers_is_an_error(build):
    def follow(tensors):
        x, online = 5 + torch.rand(50, 2), build([2, 3, 1])
        target = copy.deepcopy(online)
        for _ in range(100):
            train(online, [(x, x[:, :1])])
            with torch.no_grad():
                for own, new in zip(tensors(target), tensors(online), strict=True):
                    own.data.lerp_(new, 0.5)
                predicted = target(x)
        return (predicted - online(x)).abs().max()

    assert follow(lambda model: model.state_dict().values()) < 0.1
    with pytest.raises(ValueError, match="copy that model's buffers"):
        follow(nn.Module.parameters)


def test_validation_between_the_first_steps_leaves_the_domain_alone():
    layer, x = PUKANLayer(1, 1), 5 + torch.rand(10, 50, 1)
    for rows in x:
        train(layer.train(), [(rows, rows)]).eval()(10 * rows), layer(10 * rows)
    assert layer.domain == pytest.approx((5, 6), abs=0.1)


@pytest.mark.parametrize("loop", [train, train_compiled, lambda model, batches: train(model.eval(), batches)])
@pytest.mark.parametrize("lo", [-4, 0], ids=["both ways", "one way"])
def test_data_that_outgrow_the_domain_late_in_training_get_an_error(loop, lo):
    early, late = 2 * torch.rand(150, 32, 1) - 1, lo + (4 - lo) * torch.rand(500, 32, 1)
    model, batches = PUKAN([1, 1]), iter([(x, x) for x in (*early, *late)])
    with pytest.raises(ValueError, match=r"columns \[0\].*refine"):
        loop(model, batches)
    assert next(batches)[0].max() > 1
    wider = train(model.refine(80, late.view(-1, 1)).train(), [(x, x.sin()) for x in late], 3e-2)
    assert r_squared(wider, late[0], late[0].sin()) > 0.99


@pytest.mark.parametrize("batch", [1, 32])
def test_late_outliers_and_predictions_are_no_error(batch):
    layer, x = PUKANLayer(1, 1), 2 * torch.rand(700, batch, 1) - 1
    before = train(layer, [(rows, rows) for rows in x]).domain
    for step, rows in enumerate(x):
        layer.train()(rows.masked_fill(torch.rand_like(rows) < 0.05, 99) + 9 * (300 < step < 370))
    for rows in x:
        layer.eval()(rows + 9)
    assert layer.domain == before


def after_one_batch():
    return train(PUKANLayer(2, 1), [(torch.rand(50, 2), torch.rand(50, 1))])


def loaded(layer):
    layer.load_state_dict(after_one_batch().state_dict())
    return layer


def copied_into(layer):
    layer.grid_table.copy_(PUKANLayer(2, 1, domain=(0, 2)).grid_table)
    return layer


SETTLED = {
    "given": lambda: PUKANLayer(2, 1, domain=(0, 1)),
    "the paper's": lambda: PUKANLayer(2, 1, init="paper"),
    "fitted": lambda: PUKANLayer(2, 1).fit_domain(torch.rand(50, 2)),
    "loaded": lambda: loaded(PUKANLayer(2, 1)),
    "loaded while watching": lambda: loaded(after_one_batch()),
    "copied in place": lambda: copied_into(PUKANLayer(2, 1)),
    "copied in place while watching": lambda: copied_into(after_one_batch()),
}


@pytest.mark.parametrize("build", SETTLED.values(), ids=SETTLED)
def test_a_given_fitted_or_loaded_domain_never_changes(build):
    layer = build()
    before = layer.domain
    assert train(layer, [(9 + torch.rand(50, 2), torch.rand(50, 1))] * 70).domain == before


def test_an_open_domain_travels_too():
    fresh, x = PUKANLayer(2, 1), 5 + torch.rand(50, 2)
    targets = [train(PUKANLayer(2, 1), [(x - 5, x[:, :1])] * 70) for _ in range(3)]
    targets[0].load_state_dict(fresh.state_dict())
    targets[1].grid_table.copy_(fresh.grid_table)
    targets[2].reset_parameters()
    for layer in (*targets, pickle.loads(pickle.dumps(after_one_batch())), after_one_batch().half().float()):
        layer(x)
        assert layer.grid.bounds()[1].min() > 5.5


@both_builds
def test_a_settled_domain_is_not_looked_at_in_every_call(build, monkeypatch):
    x = torch.randn(choosing.QUIET_CALLS + 5, 64, 10)
    model = train(build([10, 3, 1]), [(rows, rows[:, :1]) for rows in x])
    monkeypatch.delattr(choosing, "observe")
    with torch.profiler.profile() as profile:
        model(x[0])
    assert not {"aten::clone", "aten::item"} & {event.name for event in profile.events()}


def test_boundary_points_first_leave_the_earlier_graph_right():
    model, (inside, _, start) = PUKAN([2, 3, 1]), wave_equation.collocation()
    narrow = copy.deepcopy(model)
    first = model(start).sum()
    model(inside)
    assert model.layers[0].domain[0] == (0, 1) and model.layers[0].domain[1] == pytest.approx((0, 3), abs=0.01)
    expected = torch.autograd.grad(narrow(start).sum(), narrow.parameters())
    torch.testing.assert_close(torch.autograd.grad(first, model.parameters()), expected)


@both_builds
@pytest.mark.parametrize("batch", [1, 50])
def test_sorted_data_train_or_name_the_cure(build, batch):
    def epoch(rows):
        x = torch.linspace(0, 10, rows).unsqueeze(1)
        return list(zip(x.split(batch), x.sin().split(batch), strict=True))

    x = torch.linspace(0, 10, 500).unsqueeze(1)
    assert r_squared(train(build([1, 8, 1]), [*epoch(500), *[(x, x.sin())] * 200]), x, x.sin()) > 0.99
    with pytest.raises(ValueError, match=r"columns \[0\].*fit_domain.*domain="):
        train(build([1, 8, 1]), epoch(20000))


def test_a_sorted_mesh_is_watched_to_its_end():
    def epoch(hi):
        mesh = torch.cartesian_prod(torch.linspace(0, hi, 200), torch.linspace(0, 0.03, 200))
        return [(rows, rows[:, :1]) for rows in mesh.split(64)]

    assert train(PUKANLayer(2, 1), epoch(1)).domain == (0, 1)
    with pytest.raises(ValueError, match="fit_domain"):
        train(PUKANLayer(2, 1), epoch(3))


@pytest.mark.parametrize("batch", [4, 32, 300])
def test_sentinels_and_a_shape_check_leave_no_trace(batch):
    layer, x = PUKANLayer(2, 1), 1990 + 30 * torch.rand(140, batch, 2)
    layer(torch.randn(1, 2))
    train(layer, [(rows.masked_fill(torch.rand_like(rows) < 0.02, -999), rows[:, :1]) for rows in x])
    torch.testing.assert_close(layer.domain, ((1990.0, 2020.0),) * 2, rtol=0, atol=1.5)


def test_each_column_beside_an_embedding_gets_its_own_room():
    layer = PUKANLayer(3, 1)
    layer(torch.cat([nn.Embedding(5, 1)(torch.randint(5, (200,))), torch.randn(200, 2) * torch.tensor([1, 1e4])], 1))
    assert 4 < layer.domain[1][1] < 6 and 4e4 < layer.domain[2][1] < 6e4


def test_a_prediction_in_training_mode_leaves_a_fitted_function_alone():
    x = 2 * torch.rand(16, 1) - 1
    by_descent, by_solving = train(PUKAN([1, 3, 1]), [(x, x.sin())] * 6), PUKANLayer(1, 1, 5)
    by_solving.weight.data = torch.linalg.lstsq(by_solving.features(x)[:, 0], x.sin()).solution.view(1, 1, 5)
    for model in (by_descent, by_solving):
        before = model(x)
        model(torch.linspace(-3, 3, 100).unsqueeze(1))
        assert torch.equal(model(x), before)
    assert r_squared(by_solving, x, x.sin()) > 0.999


def test_a_network_that_was_refined_before_training_does_not_saturate_silently():
    with pytest.raises(ValueError, match="fit_domain"):
        PUKAN([1, 3, 1], 8).refine(12)(5 + torch.rand(50, 1))


def test_each_member_of_an_ensemble_chooses_its_domain():
    members, x = [PUKANLayer(1, 1) for _ in range(2)], torch.rand(2, 50, 1) + torch.tensor([5, 50]).view(2, 1, 1)
    y = vmap(lambda rows, *state: functional_call(members[0], state, rows))(x, *stack_module_state(members))
    torch.testing.assert_close(y, torch.stack([member(rows) for member, rows in zip(members, x, strict=True)]))


def test_a_call_with_another_models_tensors_does_not_end_the_watch():
    layer, x = after_one_batch(), 5 + torch.rand(50, 2)
    functional_call(layer, PUKANLayer(2, 1, domain=(0, 2)).state_dict(), x), layer(x)
    assert layer.grid.bounds()[1].min() > 5.5


def test_the_papers_network_is_as_it_was():
    network = PUKAN([2, 12, 12, 1], init="paper")
    assert [layer.domain for layer in network.layers] == [(0, 1)] * 3
    torch.manual_seed(0)
    for layer in network.layers:
        assert torch.equal(layer.weight, torch.empty_like(layer.weight).normal_(std=1 / (20 * layer.in_features)))


@pytest.mark.parametrize("keywords", [{}, {"normalize": False}, {"basis": "cubic"}, {"hidden_domain": (3, 5)}], ids=str)
def test_a_deep_start_keeps_its_signal(keywords):
    x, shares = torch.rand(500, 16), []
    for layer, following in zip(layers := PUKAN([16] * 11, **keywords).layers, layers[1:], strict=False):
        x, (lo, hi) = layer(x), following.domain
        shares.append(x.std(0).mean().item() / (hi - lo))
        assert lo < x.min() and x.max() < hi
    assert max(shares) < 1.2 * min(shares)


CLEAN = {
    "uniform": lambda: torch.rand(1000, 3),
    "normal": lambda: torch.randn(1000, 3),
    "log-normal": lambda: torch.randn(1000, 3).exp(),
    "a rare flag": lambda: (torch.rand(1000, 3) < 0.01).float(),
    "two clusters": lambda: torch.rand(1000, 3) + 50 * (torch.rand(1000, 3) < 0.2),
    "few rows": lambda: torch.randn(5, 3).exp(),
}


@pytest.mark.parametrize("draw", CLEAN.values(), ids=CLEAN)
def test_fit_domain_keeps_clean_ranges_exactly_and_leaves_out_sentinels(draw):
    x = draw()
    expected = PUKANLayer(3, 1, domain=torch.stack(x.aminmax(dim=0), 1)).domain
    assert PUKANLayer(3, 1).fit_domain(x).domain == expected
    if len(x) > 5 and x.median():
        spoilt = torch.cat([x, x.new_tensor([-999] * 8 + [1e4, 1e9]).unsqueeze(1).expand(-1, 3)])
        assert PUKANLayer(3, 1).fit_domain(spoilt).domain == expected


@pytest.mark.parametrize("prepare", [lambda model, x: model, PUKAN.fit_domain], ids=["chosen", "fitted"])
def test_an_outlier_does_no_harm(prepare):
    x = torch.cat([3 * torch.rand(499, 1), torch.full((1, 1), 1e6)])
    model = train(prepare(PUKAN([1, 8, 1]), x), [(x, torch.sin(3 * x))] * 200)
    assert r_squared(model, x[:-1], torch.sin(3 * x[:-1])) > 0.99


def test_fit_domain_takes_arrays_and_data_frames():
    frame = pd.DataFrame({"count": [1, 5, 3], "size": [0.1, 0.7, 0.2], "flag": [True, False, True]})
    for data in (frame, frame.convert_dtypes(), frame.to_numpy(float)[::-1], frame.to_numpy().tolist()):
        assert PUKAN([3, 1]).fit_domain(data).layers[0].domain == ((1, 5), (0.1, 0.7), (0, 1))
    with pytest.raises(TypeError, match="numbers.*'red'"):
        PUKAN([3, 1]).fit_domain(frame.assign(flag="red"))
    with pytest.raises(ValueError, match=r"NaN.*\[1\]"):
        PUKAN([3, 1]).fit_domain(frame.assign(size=np.nan))


@pytest.mark.parametrize("reload", [False, True])
def test_fit_domain_never_moves_a_trained_or_loaded_function(reload):
    x = 3 * torch.rand(200, 2)
    model = train(PUKAN([2, 3, 1]).fit_domain(x + 1).fit_domain(x), [(x, x[:, :1])] * 2)
    if reload:
        state, model = model.state_dict(), PUKAN([2, 3, 1])
        model.load_state_dict(state)
    before = model(x)
    assert torch.equal(model.fit_domain(x[:50] / 2)(x), before)
    with pytest.raises(ValueError, match="trained or loaded.*reset_parameters"):
        model.fit_domain(2 * x)
    assert torch.equal(model(x), before)
    model.reset_parameters()
    assert model.fit_domain(2 * x).layers[0].grid.bounds()[1].min() > 5
