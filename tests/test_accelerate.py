"""`accelerate`, on our stand-ins for other libraries' layers."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from bench.stand_ins import EfficientKANStandIn, FastKANStandIn, PaperStandIn, stack
from pukan_triton import accelerate

from .accuracy import value_and_gradients

pytestmark = pytest.mark.parametrize("backend", ["native"])

LAYERS = {
    "PU-GKAN": PaperStandIn,
    "GKAN": partial(PaperStandIn, normalise=False),
    "PU-Matérn 1": partial(PaperStandIn, nu=1),
    "PU-Matérn 5": partial(PaperStandIn, nu=5),
    "Matérn 3": partial(PaperStandIn, nu=3, normalise=False),
    "FastKAN": FastKANStandIn,
    "bare FastKAN": partial(FastKANStandIn, norm=False, base=False),
    "efficient-kan": EfficientKANStandIn,
}


def pair(build):
    original = build()
    model = copy.deepcopy(original)
    return original, model, accelerate(model)


def trained(model, x):
    """Outputs and gradients of a loss on second derivatives."""
    x = x.detach().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [y, slope, curvature, *torch.autograd.grad(y.sum() + curvature.square().mean(), parameters)]


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_outputs_and_derivatives_stay_the_same(layer, kernel_calls):
    original, model, report = pair(lambda: layer(6, 5))
    assert (report.swapped, report.skipped) == ([""], []) and report.entries[0].error < 1e-5
    x = 2 * torch.randn(4, 50, 6)
    kernel_calls.clear()
    results = trained(model, x)
    assert kernel_calls["forward"] and kernel_calls["gradients"]
    for result, own, exact in zip(results, trained(original, x), trained(original.double(), x.double()), strict=True):
        # Beside the original's own rounding, the kernels place x on the grid in float32: a rounding for each spacing.
        placing = 10 * torch.finfo(torch.float32).eps * exact.abs().max()
        assert (result - exact).abs().max() <= 4 * (own - exact).abs().max() + placing


@pytest.mark.parametrize("layer", [PaperStandIn, FastKANStandIn, EfficientKANStandIn])
def test_the_model_stays_itself(layer, kernel_calls):
    model, x = stack(layer, [4, 5, 3]), torch.rand(9, 4)
    original, parameters, attributes = copy.deepcopy(model), dict(model.named_parameters()), set(vars(model[0]))
    optimisers = [torch.optim.SGD(m.parameters(), 0.01) for m in (model, original)]
    assert accelerate(model).swapped == accelerate(model).swapped == ["0", "1"]
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    assert set(vars(model[0])) == attributes and repr(model) == repr(original) and isinstance(model[0], layer)
    for network, optimiser in zip((model, original), optimisers, strict=True):
        network(x).sum().backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    model.load_state_dict(original.state_dict())
    original.load_state_dict(model.state_dict())

    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float()):
        kernel_calls.clear()
        torch.testing.assert_close(y := twin(x), original(x))
        y.sum().backward()
        assert len(kernel_calls["gradients"]) == 2
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), original(x))
    torch.testing.assert_close(torch.func.jacfwd(model)(x), torch.func.jacfwd(original)(x))
    with torch.autocast("cpu"):
        assert model(x).dtype == original(x).dtype
    collected = weakref.ref(twin[0])
    del twin, y
    kernel_calls.clear()
    gc.collect()
    assert collected() is None


class Adapter(nn.Module):
    """A low-rank update that starts at zero."""

    def __init__(self, linear):
        super().__init__()
        self.linear, self.update = linear, nn.Parameter(torch.zeros_like(linear.weight))

    weight = property(lambda self: self.linear.weight)
    bias = property(lambda self: self.linear.bias)

    def forward(self, x):
        return self.linear(x) + F.linear(x, self.update)


def adapt(layer):
    layer.spline_linear = Adapter(layer.spline_linear)
    nn.init.constant_(layer.spline_linear.update, 0.1)


CHANGES = {
    "set_eps": (PaperStandIn, lambda layer: layer.set_eps(0.3), True),
    "a flag": (PaperStandIn, lambda layer: setattr(layer, "normalise", False), True),
    "width": (FastKANStandIn, lambda layer: setattr(layer.rbf, "denominator", 1.0), True),
    "grid through .data": (FastKANStandIn, lambda layer: layer.rbf.grid.data.mul_(2), True),
    "loaded grid": (EfficientKANStandIn, lambda m: m.load_state_dict({**m.state_dict(), "grid": m.grid + 0.3}), True),
    "update_grid": (EfficientKANStandIn, lambda layer: layer.update_grid(torch.ones(2, 4)), False),
    "trained grid": (FastKANStandIn, lambda layer: layer.rbf.grid.requires_grad_(), False),
    "hook": (FastKANStandIn, lambda layer: layer.rbf.register_forward_hook(lambda m, x, y: 2 * y), False),
    "adapter": (FastKANStandIn, adapt, False),
    "__init__ again": (EfficientKANStandIn, lambda layer: (torch.manual_seed(1), layer.__init__(4, 2, 9)), True),
}


@pytest.mark.parametrize(("layer", "change", "stays_fast"), CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_followed(layer, change, stays_fast, kernel_calls):
    original, model, _ = pair(lambda: layer(4, 3))
    x = torch.randn(9, 4, requires_grad=True)
    change(original), change(model)
    kernel_calls.clear()
    y = checkpoint(model, x, use_reentrant=False)  # the new check runs inside, unseen
    assert bool(kernel_calls["forward"]) == stays_fast
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), x)) for out in (y, original(x))])


def edited(forward):
    return lambda: type("Edited", (FastKANStandIn,), {"forward": forward})(4, 3)


def changed(layer, change):
    def build():
        change(built := layer(4, 3))
        return built

    return build


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return own(self, x)


def tanh_bumps(layer):
    layer.rbf.__class__ = type("Tanh", (nn.Module,), {"forward": lambda m, x: 1 - (x[..., None] - m.grid).tanh() ** 2})


own = FastKANStandIn.forward
SKIPPED = {
    "scaled a little": (edited(lambda self, x: own(self, x) * 1.0001), "another function"),
    "clamped far out": (edited(lambda self, x: own(self, x.clamp(-100, 100))), "another function"),
    "only without grad": (edited(lambda self, x: own(self, x) + (not torch.is_grad_enabled())), "another function"),
    "large weights": (edited(lambda s, x: own(s, x) * (s.spline_linear.weight.abs().max() < 50)), "another function"),
    "zeros": (edited(lambda self, x: own(self, x.masked_fill(x == 0, 0.5))), "another function"),
    "NaN": (edited(lambda self, x: own(self, x.nan_to_num())), "NaN"),
    "no autocast": (edited(torch.autocast("cpu", enabled=False)(own)), "autocast"),
    "float32 only": (edited(lambda self, x: own(self, x) * (1 + (x.dtype == torch.float32))), "in torch.float32"),
    "dropout": (edited(lambda self, x: F.dropout(own(self, x), 0.001, self.training)), "random"),
    "eval only": (edited(lambda self, x: own(self, x) + (not self.training)), "another function"),
    "detached": (edited(lambda self, x: own(self, x.detach()) + 0 * x[..., :1]), "gradients"),
    "state": (edited(counting), "state"),
    "raises": (edited(lambda self, x: 1 / 0), "ZeroDivisionError"),
    "FasterKAN's basis": (changed(FastKANStandIn, tanh_bumps), "another function"),
    "zero adapter": (changed(FastKANStandIn, lambda m: setattr(m, "base_linear", Adapter(m.base_linear))), "another"),
    "hook": (changed(FastKANStandIn, lambda m: m.register_forward_hook(lambda *args: None)), "hook"),
    "pruned child": (changed(FastKANStandIn, lambda m: prune.identity(m.spline_linear, "weight")), "hook"),
    "weight norm": (changed(FastKANStandIn, lambda m: parametrizations.weight_norm(m.spline_linear)), "parametrized"),
    "uneven": (changed(EfficientKANStandIn, lambda m: m.update_grid(torch.ones(2, 4))), "uneven"),
    "quadratic": (lambda: EfficientKANStandIn(4, 3, degree=2), "degree 2"),
    "meta": (lambda: PaperStandIn(4, 3).to("meta"), "meta"),
}


@pytest.mark.parametrize(("build", "reason"), SKIPPED.values(), ids=SKIPPED)
def test_anything_else_is_skipped_with_the_reason(build, reason, backend):
    model = nn.Sequential(build(), EfficientKANStandIn(3, 2))
    kind, random_state = type(model[0]), torch.get_rng_state()
    report = accelerate(model)
    assert (report.swapped, report.skipped) == (["1"], ["0"]) and reason in str(report)
    assert type(model[0]) is kind and torch.equal(torch.get_rng_state(), random_state)


def test_other_ways_of_calling_run_the_layers_own_code(backend):
    original, model, _ = pair(edited(lambda self, x, norm=True: own(self, x.flatten(0, -2), norm)))
    x = torch.randn(2, 5, 4)
    for arguments in ((x,), (x[0], False), (x[0, :0],)):
        assert torch.equal(model(*arguments), original(*arguments))


def test_a_subclass_a_shared_layer_and_no_grad(kernel_calls):
    shared = type("Subclass", (EfficientKANStandIn,), {})(3, 3)
    model, x, v = nn.Sequential(shared, shared), torch.rand(5, 3), torch.rand(5, 3)
    expected = value_and_gradients(model, x, v)
    with torch.inference_mode():
        assert accelerate(model).swapped == ["0"]
    torch.testing.assert_close(value_and_gradients(model, x, v), expected)
    assert len(kernel_calls["gradients"]) == 2


def test_a_changed_class_attribute_is_followed(backend):
    kind = type("Gained", (FastKANStandIn,), {"gain": 1.0, "forward": lambda self, x: self.gain * own(self, x)})
    original, model, report = pair(lambda: kind(4, 3))
    kind.gain, x = 0.5, torch.rand(5, 4)
    assert report.swapped and torch.equal(model(x), original(x))


def test_finding_nothing_warns(backend):
    with pytest.warns(UserWarning, match="no layer"):
        assert not accelerate(nn.Linear(2, 2)).swapped
