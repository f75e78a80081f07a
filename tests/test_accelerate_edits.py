"""Layers as users edit and change them. An accelerated one does what the original does, or is left with the reason."""

import collections
import copy
import functools
import random
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from bench.stand_ins import EfficientKANStandIn, FastKANStandIn, PaperStandIn
from pukan_triton import accelerate
from pukan_triton.migration import accelerated

pytestmark = pytest.mark.parametrize("backend", ["native"])

GAIN, LOG = 1.0, []
own = FastKANStandIn.forward


def edited(forward, **attributes):
    def build():
        layer = type("Edited", (FastKANStandIn,), {"forward": forward, "shift": 0.0})(4, 3)
        for name, value in copy.deepcopy(attributes).items():
            setattr(layer, name, value)
        return layer

    return build


def changed(layer, change):
    def build():
        change(built := layer(4, 3))
        return built

    return build


def pair(build):
    original, model = [(torch.manual_seed(0), build())[1] for _ in range(2)]
    assert accelerate(model).swapped == [""]
    return original, model


def assert_same(model, original, x, call=lambda layer, x: layer(x)):
    results = []
    for layer in (model, original):
        torch.manual_seed(1)
        y = call(layer, given := x.clone().requires_grad_())
        results.append([y, torch.autograd.grad(y.sum(), given) if y.requires_grad else None, torch.rand(1)])
    torch.testing.assert_close(*results, equal_nan=True)


class Adapter(nn.Module):
    """A low-rank update."""

    def __init__(self, linear):
        super().__init__()
        self.linear, self.update = linear, nn.Parameter(torch.full_like(linear.weight, 0.1))

    def forward(self, x):
        return self.linear(x) + F.linear(x, self.update)


def partly_without_grad(self, x):
    with torch.no_grad():
        shift = x.mean(1, keepdim=True)
    return own(self, x + shift)


EDITS = {
    "scaled a little": edited(lambda self, x: own(self, x) * 1.0001),
    "clamped far out": edited(lambda self, x: own(self, x.clamp(-100, 100), False)),
    "only without grad": edited(lambda self, x: own(self, x) + (not torch.is_grad_enabled())),
    "only in inference": edited(lambda self, x: own(self, x) + (not x.requires_grad)),
    "large weights": edited(lambda s, x: own(s, x) * (s.spline_linear.weight.abs().max() < 50)),
    "NaN": edited(lambda self, x: own(self, x.nan_to_num())),
    "float32 only": edited(lambda self, x: own(self, x) * (1 + (x.dtype == torch.float32))),
    "dropout": edited(lambda self, x: F.dropout(own(self, F.dropout(x, 0.2)), 0.3, self.training)),
    "eval only": edited(lambda self, x: own(self, x) + (not self.training)),
    "detached": edited(lambda self, x: own(self, x.detach()) + 0.5 * x.data[..., :1] * x[..., 1:2]),
    "partly without grad": edited(partly_without_grad),
    "only at one batch size": edited(lambda self, x: own(self, x) * (2 if x.shape[0] == 1000 else 1)),
    "by the batch size": edited(lambda self, x: own(self, x) / x.size(0) ** 0.5),
    "by len": edited(lambda self, x: own(self, x) + len(x) % 7),
    "in place": edited(lambda self, x: F.relu(own(self, x).mul_(2).clamp_(max=1), inplace=True)),
    "batch norm": edited(lambda self, x: self.norm(own(self, x)), norm=nn.BatchNorm1d(3)),
    "an adapter": changed(FastKANStandIn, lambda m: setattr(m, "spline_linear", Adapter(m.spline_linear))),
    "weight norm": changed(FastKANStandIn, lambda m: parametrizations.weight_norm(m.spline_linear)),
    "a hook of its own": changed(FastKANStandIn, lambda m: m.register_forward_hook(lambda m, x, y: 2 * y)),
}


@pytest.mark.parametrize("build", EDITS.values(), ids=EDITS)
@pytest.mark.filterwarnings("error:an accelerated")
def test_an_edit_is_kept(build, kernel_calls):
    original, model = pair(build)
    odd = torch.randn(9, 4)
    odd[0, 0], odd[1, 0] = 1e4, 0
    for x in (odd, torch.randn(1000, 4)):
        assert_same(model, original, x)
    assert_same(model.eval(), original.eval(), odd.masked_fill(odd == 0, torch.nan))
    assert_same(model, original, odd, torch.no_grad()(lambda layer, x: layer(x.detach())))
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert len(kernel_calls["forward"]) >= 4


def closure():
    gain = 1.0

    def set_gain(value):
        nonlocal gain
        gain = value

    return edited(lambda self, x: gain * own(self, x), set_gain=set_gain)()


def set_global(layer):
    global GAIN
    GAIN = 3.0


CONFIG = types.SimpleNamespace(dropout=0.0, options={"gain": [1.0]})
CHANGES = {
    "set_eps": (lambda: PaperStandIn(4, 3), lambda m: m.set_eps(0.3)),
    "a flag": (lambda: PaperStandIn(4, 3), lambda m: setattr(m, "normalise", False)),
    "a new attribute": (lambda: PaperStandIn(4, 3), lambda m: setattr(m, "nu", 5)),
    "a child's width": (edited(own), lambda m: setattr(m.rbf, "denominator", 1.0)),
    "centres through .data": (edited(own), lambda m: m.rbf.grid.data.mul_(2)),
    "update_grid": (lambda: EfficientKANStandIn(4, 3), lambda m: m.update_grid(torch.ones(2, 4))),
    "__init__ again": (lambda: EfficientKANStandIn(4, 3), lambda m: (torch.manual_seed(1), m.__init__(4, 2, 9))),
    "another activation": (lambda: EfficientKANStandIn(4, 3), lambda m: setattr(m, "base_activation", nn.Tanh())),
    "a mask": (edited(lambda m, x: own(m, x) * m.mask, mask=torch.ones(3)), lambda m: m.mask.data[0].zero_()),
    "a global": (edited(lambda m, x: GAIN * own(m, x)), set_global),
    "a closure": (closure, lambda m: m.set_gain(2.0)),
    "a class attribute": (
        edited(lambda m, x: own(m, x) + m.shift),
        lambda m: setattr(accelerated.original_class(m), "shift", 1.0),
    ),
    "one that hides it": (edited(lambda m, x: own(m, x) + m.shift), lambda m: setattr(m, "shift", 1.0)),
    "dropout in a config": (
        edited(lambda m, x: F.dropout(own(m, x), m.config.dropout), config=CONFIG),
        lambda m: setattr(m.config, "dropout", 0.5),
    ),
    "an item in a config": (
        edited(lambda m, x: own(m, x) * m.config.options["gain"][-1], config=CONFIG),
        lambda m: m.config.options["gain"].append(2.0),
    ),
    "a method": (
        edited(lambda m, x: own(m, x)),
        lambda m: setattr(m.rbf, "forward", lambda x: (x[..., None] * m.rbf.grid).cos()),
    ),
}


@pytest.mark.parametrize(("build", "change"), CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("error:an accelerated")
def test_a_later_change_is_followed(build, change, compiled, kernel_calls, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    (original, model), x = pair(build), torch.randn(9, 4)
    torch.compiler.reset()
    if compiled:  # the compiler has blind spots of its own
        original, model = (torch.compile(layer, fullgraph=True, backend="eager") for layer in (original, model))
    for _ in range(2):
        kernel_calls.clear()
        assert_same(model, original, x, lambda layer, x: checkpoint(layer, x, use_reentrant=False))
        assert kernel_calls["forward"]
        for layer in (model, original) if _ == 0 else ():
            change(getattr(layer, "_orig_mod", layer))


def test_parameters_that_the_code_exchanges_are_exchanged(kernel_calls):
    def exchanging(self, x):
        self.layernorm.weight, self.layernorm.bias = self.layernorm.bias, self.layernorm.weight
        return own(self, x)

    original, model = pair(edited(exchanging))
    for _ in range(3):
        torch.testing.assert_close(model.state_dict(), original.state_dict())
        torch.testing.assert_close(model(x := torch.rand(9, 4)), original(x))
    assert len(kernel_calls["forward"]) == 3


def test_attributes_that_the_code_sets_are_set(kernel_calls):
    def forward(self, x):
        self.device, self.last = x.device, [own(self, x)]
        return self.last[0] * 2

    original, model = pair(edited(forward))
    assert not hasattr(model, "last")
    for rows in (5, 6, 7):
        assert_same(model, original, torch.randn(rows, 4))
        torch.testing.assert_close(model.last, original.last)
    assert len(kernel_calls["forward"]) == 3 and model.device == original.device


FALLS_BACK = {
    "trained": lambda m: m.rbf.grid.requires_grad_(),
    "has a hook": lambda m: m.rbf.register_forward_hook(lambda m, x, y: 2 * y),
    "global hooks": lambda m: nn.modules.module.register_module_forward_hook(lambda m, x, y: 1.1 * y),
}


@pytest.mark.parametrize("reason", FALLS_BACK)
def test_a_layer_that_falls_back_says_why_once(reason, kernel_calls):
    (original, model), x = pair(edited(own)), torch.randn(9, 4)
    handles = [FALLS_BACK[reason](layer) for layer in (model, original)]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(model, original, x), assert_same(model, original, x)
    finally:
        for handle in handles:
            handle.requires_grad_(False) if isinstance(handle, torch.Tensor) else handle.remove()
    assert [reason in str(warning.message) for warning in caught] == [True] and not kernel_calls["forward"]
    assert_same(model, original, x)
    assert kernel_calls["forward"]


def test_state_that_changes_at_every_call_is_not_recorded_for_ever(backend, monkeypatch):
    monkeypatch.setattr(accelerated, "_FREE_RECORDINGS", 3)
    original, model = pair(edited(lambda m, x: own(m, x) + m.shift))
    with pytest.warns(UserWarning, match="too often"):
        for original.shift in range(5):
            model.shift = original.shift
            assert_same(model, original, torch.randn(9, 4))


def counting(self, x):
    self.calls += 1
    return own(self, x)


def through_a_view(self, x):
    y = own(self, x)
    y[:, 0].zero_()
    return y


class Truncated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, v: v)


def with_basis(function):
    return changed(
        FastKANStandIn, lambda m: setattr(m.rbf, "__class__", type("Other", (nn.Module,), {"forward": function}))
    )


def with_splines(old, new):
    import inspect
    import textwrap

    source, scope = (
        textwrap.dedent(inspect.getsource(EfficientKANStandIn.forward)),
        {"torch": torch, "F": F, "Tensor": None},
    )
    assert old in source
    exec(source.replace(old, new), scope)
    return lambda: type("Edited", (EfficientKANStandIn,), {"forward": scope["forward"]})(4, 3, degree=1)


SKIPPED = {
    "random.random": (edited(lambda m, x: own(m, x) * (random.random() < 2)), "random"),
    "an imported uniform": (edited(lambda m, x, draw=random.uniform: own(m, x) + draw(0, 1)), "random"),
    "NumPy's generator": (
        edited(lambda m, x, draw=np.random.rand: own(m, x) + draw()),
        "cannot be followed|random|rand",
    ),
    "the time": (edited(lambda m, x: own(m, x) * (time.time() > 0)), "time"),
    "print": (edited(lambda m, x: print() or own(m, x)), "print"),
    "a defaultdict": (
        edited(lambda m, x: m.log["x"].append(1) or own(m, x), log=collections.defaultdict(list)),
        "keeps state",
    ),
    "a global list": (edited(lambda m, x: LOG.append(x) or own(m, x)), "keeps state"),
    "a counter": (edited(counting, calls=0), "keeps state"),
    "an array": (edited(lambda m, x: own(m, x) * float(m.gains[0]), gains=np.ones(2)), "ndarray"),
    "a value": (edited(lambda m, x: own(m, x) if x.max() < 1e3 else x), "values in a tensor"),
    "its input": (edited(lambda m, x: own(m, x.clamp_(-1, 1))), "in place"),
    "its input, made contiguous": (edited(lambda m, x: own(m, x.contiguous().mul_(2))), "in place"),
    "an OrderedDict": (edited(lambda m, x: collections.OrderedDict(y=own(m, x))), "OrderedDict"),
    "torch.save": (edited(lambda m, x: torch.save(x, "never written") or own(m, x)), "save"),
    "a view": (edited(through_a_view), "through a view"),
    "a custom Function": (edited(lambda m, x: own(m, Truncated.apply(x))), "custom autograd Function"),
    "a custom Function that C calls": (edited(lambda m, x: own(m, *map(Truncated.apply, [x]))), "custom autograd"),
    "raises": (edited(lambda m, x: 1 / 0), "example_inputs: on an input guessed from its sizes, its code raised Zero"),
    "another bump": (with_basis(lambda m, x: 1 / (1 + (x[..., None] - m.grid) ** 2)), "not written as"),
    "another bump, multiplied and summed": (
        edited(
            lambda m, x: (m.spline_linear.weight.view(3, 4, 8) / (x[:, None, :, None] - m.rbf.grid).cosh()).sum((2, 3))
        ),
        "it uses cosh",
    ),
    "another softmax": (with_basis(lambda m, x: (-(x[..., None] - m.grid).abs()).softmax(-1)), "softmax"),
    "distances between rows": (
        edited(lambda m, x: torch.cdist(x, m.spline_linear.weight[:, :4]).exp()),
        "operations: cdist, exp",
    ),
    "vmap": (edited(lambda m, x: torch.vmap(functools.partial(own, m))(x)), "vmap"),
    "nearly a Gaussian": (with_basis(lambda m, x: (-((x[..., None] - m.grid).abs() ** 2.001)).exp()), "not written as"),
    "a Gaussian cut off far out": (
        with_basis(lambda m, x: (-((x[..., None] - m.grid) ** 2).clamp(max=900)).exp()),
        "not written as",
    ),
    "a sine that turns far out": (with_basis(lambda m, x: (x[..., None] + m.grid + 99).abs().sin()), "not written as"),
    "trained centres": (changed(FastKANStandIn, lambda m: m.rbf.grid.requires_grad_()), "parameters: rbf.grid"),
    "knots counted twice": (with_splines("at < knots", "at <= knots"), "not written as"),
    "a pruned child": (changed(FastKANStandIn, lambda m: prune.identity(m.spline_linear, "weight")), "hook"),
    "a patched forward": (changed(FastKANStandIn, lambda m: setattr(m, "forward", m.forward)), "replaced"),
    "meta": (lambda: PaperStandIn(4, 3).to("meta"), "meta"),
}


@pytest.mark.parametrize(("build", "reason"), SKIPPED.values(), ids=SKIPPED)
def test_anything_else_is_skipped_with_the_reason(build, reason, backend, capsys):
    model = nn.Sequential(build(), EfficientKANStandIn(3, 2))

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return type(model[0]), generators, list(LOG), repr({k: v for k, v in vars(model[0]).items() if k[0] != "_"})

    before, report = state(), accelerate(model)
    assert (report.swapped, report.skipped) == (["1"], ["0"]) and any(word in str(report) for word in reason.split("|"))
    assert state() == before and not capsys.readouterr().out


def test_another_threads_random_numbers_do_not_repeat(backend):
    model, draws, done = edited(lambda m, x: F.dropout(own(m, x)))(), [], threading.Event()

    def draw():
        while not done.wait(0.001):
            draws.append(torch.rand((), dtype=torch.float64).item())

    (thread := threading.Thread(target=draw)).start()
    accelerate(model)
    done.set(), thread.join()
    assert len(set(draws)) == len(draws) > 2


class Powers(nn.Module):
    def __init__(self, features, inputs=4):
        super().__init__()
        self.in_features, self.features, self.weight = (
            inputs,
            features,
            nn.Parameter(torch.randn(3, inputs * 4) / inputs),
        )
        self.register_buffer("mask", torch.ones(inputs, dtype=torch.bool))
        self.register_buffer("orders", torch.arange(4.0))
        self.register_buffer("margin", torch.zeros(()))

    def forward(self, x):
        return F.linear(self.features(self, x).flatten(1), self.weight)


def stacked(x, factor=1):
    return torch.stack([x * factor, x**2, x**3 * factor, x**4], -1)


@functools.lru_cache
def cached_centres():
    return torch.linspace(-1, 1, 4)


TRAPS = {
    "a number equal to the width": lambda: Powers(lambda m, x: stacked(x) / 128, 128),
    "the batch size in polynomials": lambda: Powers(lambda m, x: stacked(x) / x.shape[0]),
    "the batch size in waves": lambda: Powers(lambda m, x: (x[..., None] * m.orders / x.shape[0]).cos()),
    "rounding": lambda: Powers(
        lambda m, x: ((x[..., None] * m.orders).cos() * 3).to(torch.int32).float() + x[..., None]
    ),
    "a mask for each input": lambda: Powers(lambda m, x: stacked(x, m.mask)),
    "a margin": lambda: Powers(lambda m, x: (-(((x[..., None] - m.orders).abs() + m.margin) ** 2)).exp()),
    "a curve that overflows": lambda: Powers(lambda m, x: 1 / (x[..., None] - m.orders).cosh()),
    "cached centres": lambda: Powers(lambda m, x: (-((x[..., None] - cached_centres()) ** 2)).exp()),
}


@pytest.mark.parametrize("build", TRAPS.values(), ids=TRAPS)
@pytest.mark.filterwarnings("ignore:accelerate found", "ignore:an accelerated")
def test_what_a_probe_could_miss(build, backend):
    original = copy.deepcopy(model := build())
    accelerate(model)
    for layer in (model, original):
        layer.mask[0], layer.margin.data = False, torch.tensor(0.5)
    assert_same(model, original, torch.rand(11, model.in_features))


def offsets(layer, x):
    return x[..., None] - layer.orders


SHAPED_BY_A_MARGIN = {
    "after the square": lambda m, x: (-(offsets(m, x) ** 2) / m.margin).exp(),
    "after abs": lambda m, x: (offsets(m, x).abs() / -m.margin).exp(),
    "before the shift": lambda m, x: (-((x[..., None] / m.margin.expand(4) - m.orders) ** 2)).exp(),
}


@pytest.mark.parametrize("name", SHAPED_BY_A_MARGIN)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore:an accelerated")
def test_a_width_may_become_infinite_or_negative(name, compiled, kernel_calls):
    original, model = pair(changed(lambda *sizes: Powers(SHAPED_BY_A_MARGIN[name]), lambda m: m.margin.fill_(2)))
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    for width in (1.5, torch.inf, -7.0, 0.5):
        model.margin.data.fill_(width), original.margin.data.fill_(width), kernel_calls.clear()
        assert_same(run, original, torch.rand(11, 4))
    assert bool(kernel_calls["forward"]) == (not compiled or "shift" in name)


def test_knots_out_of_order_are_left_to_the_layers_own_code(backend):
    original, model = pair(lambda: EfficientKANStandIn(4, 3))
    model.grid.data[1, 5] = original.grid.data[1, 5] = 0.9
    with pytest.warns(UserWarning, match="out of order"):
        assert_same(model, original, torch.rand(11, 4))


@pytest.mark.parametrize("powers", [(1, 2, 3, 4), (0, 3, 7, 12)])
@pytest.mark.parametrize("bounded", [torch.tanh, lambda x: x.log().sigmoid()])
def test_high_powers_of_tiny_inputs_keep_their_digits(powers, bounded, kernel_calls):
    layers = pair(lambda: Powers(lambda m, x: bounded(x)[..., None] ** torch.tensor(powers)))
    x = 2e-3 + 1e-3 * torch.rand(11, 4)
    expected, result = (torch.autograd.grad(layer(x).sum(), layer.weight) for layer in layers)
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=0)
    assert kernel_calls["gradients"]


def test_a_result_kept_from_a_loop_stays_on_the_way_to_the_output(backend):
    def keeping(self, x):
        self.kept = [(k * x).cos() for k in range(1, 5)]
        return torch.stack(self.kept, -1)

    model = Powers(keeping)
    with pytest.warns(UserWarning, match="no layer"):
        accelerate(model)
    assert torch.autograd.grad(model(torch.rand(5, 4, requires_grad=True)).sum(), model.kept[1])[0].any()


def test_the_caller_can_do_what_it_could_before(backend, monkeypatch):
    def keeping(self, x):
        self.kept = (x[..., None] * self.orders).cos()
        return self.kept

    (_, model), x = pair(lambda: Powers(keeping)), torch.rand(5, 4, requires_grad=True)
    assert torch.autograd.grad(model(x).sum(), model.kept)[0].any()
    original, model = pair(lambda: FastKANStandIn(4, 4, norm=False, base=False))
    assert_same(model, original, x, lambda layer, x: (hidden := x * 1).add_(layer(hidden)))
    monkeypatch.setattr(FastKANStandIn, "forward", lambda self, x: 2 * own(self, x))
    assert_same(model, original, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:Lazy modules")
@pytest.mark.parametrize("with_examples", [False, True])
def test_other_kinds_of_module_around_the_layers(with_examples, backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scripted, self.lazy = (
                FastKANStandIn(4, 3),
                torch.jit._script.script(nn.Tanh()),
                nn.LazyLinear(2),
            )
            self.register_buffer("links", torch.eye(5).to_sparse())
            self.history = []

        def forward(self, x):
            self.history.append(len(x))
            y = self.lazy(self.scripted(self.links @ self.layer(x.requires_grad_())))
            return torch.autograd.grad(y.sum(), x)[0]

    model = Model()
    assert accelerate(model, torch.rand(5, 4) if with_examples else None).swapped == ["layer"] and not model.history
    assert model(torch.rand(5, 4)).shape == (5, 4) and model.lazy.in_features == 3
