"""`accelerate`: which computations it finds, and that the model stays itself."""

import copy
import gc
import itertools
import math
import pickle
import warnings
import weakref
from functools import partial

import kan
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.stand_ins import (
    ConvolutionStandIn,
    EfficientKANStandIn,
    FastKANStandIn,
    FourierStandIn,
    PaperStandIn,
    PolynomialStandIn,
    stack,
)
from pukan_triton import accelerate, derivatives
from pukan_triton.migration import accelerated
from pukan_triton.migration.rewriting import objections, runtime
from pukan_triton.ops import convolution

from .accuracy import value_and_gradients

pytestmark = [pytest.mark.parametrize("backend", ["native"]), pytest.mark.filterwarnings("error:an accelerated")]


@pytest.fixture(autouse=True)
def kernels_at_every_size(request, monkeypatch):
    if "small_calls" not in request.node.name:
        monkeypatch.setattr(objections, "_LEAST", dict.fromkeys(objections._LEAST, 0))
    monkeypatch.setattr(accelerated, "_shared", {})


def pair(build, *examples):
    original = build()
    model = copy.deepcopy(original)
    return original, model, accelerate(model, *examples)


def trained(model, x):
    """Outputs and gradients of a loss on second derivatives."""
    x = x.detach().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    first_order = torch.autograd.grad(model(x).cos().sum(), [x, *parameters])
    return [y, slope, curvature, *first_order, *torch.autograd.grad(y.sum() + curvature.square().mean(), parameters)]


def assert_as_accurate(model, original, x):
    exact_twin = copy.deepcopy(original).double()
    for result, own, exact in zip(
        trained(model, x), trained(original, x), trained(exact_twin, x.double()), strict=True
    ):
        assert result.shape == own.shape and result.dtype == own.dtype
        assert (result - exact).abs().max() <= 4 * (own - exact).abs().max() + 10 * 2**-23 * exact.abs().max()


def uneven(inputs, outputs):
    layer = EfficientKANStandIn(inputs, outputs, 30)
    layer.update_grid(torch.randn(2, inputs))
    return layer


LAYERS = {
    "PU-GKAN": PaperStandIn,
    "GKAN": partial(PaperStandIn, normalise=False),
    "PU-Matérn 1": partial(PaperStandIn, nu=1),
    "PU-Matérn 5": partial(PaperStandIn, nu=5),
    "Matérn 3": partial(PaperStandIn, nu=3, normalise=False),
    "FastKAN": FastKANStandIn,
    "bare FastKAN": partial(FastKANStandIn, norm=False, base=False),
    **{f"splines of degree {degree}": partial(EfficientKANStandIn, degree=degree) for degree in (1, 3, 5)},
    "uneven knots": uneven,
    "polynomials": PolynomialStandIn,
    "trained polynomials": partial(PolynomialStandIn, trained=True),
    "Fourier": FourierStandIn,
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_outputs_and_derivatives_stay_the_same(layer, kernel_calls):
    original, model, report = pair(lambda: layer(6, 5))
    assert (report.swapped, report.skipped) == ([""], []) and report.entries[0].error < 1e-6
    assert_as_accurate(model, original, 2 * torch.randn(4, 50, 6))
    assert kernel_calls["forward"] and kernel_calls["gradients"] and not kernel_calls["expand"]


class Written(nn.Module):
    """A layer of 4 inputs, 3 outputs and 6 features, in the given words."""

    def __init__(self, function, shape=(3, 4, 6)):
        super().__init__()
        self.function, self.weight, self.in_features = function, nn.Parameter(torch.randn(shape) / 3), 4
        self.register_buffer("centres", torch.randn(4, 6).sort().values)
        self.register_buffer("widths", torch.rand(6) + 0.5)
        self.register_buffer("orders", torch.arange(6))

    def bumps(self, x):
        return torch.exp(-self.widths * (self.centres - x.unsqueeze(-1)) ** 2)

    def summed(self, features):
        return F.linear(features.flatten(-2), self.weight.flatten(1))

    def forward(self, x):
        return self.function(self, x)


def in_place_recurrence(self, x):
    x, terms = x.sigmoid(), x.new_ones(*x.shape, 6)
    for n in range(1, 6):
        terms[..., n] = (x - 0.5 * n) * terms[..., n - 1].clone()
    return self.summed(terms)


def chebyshev_by_angles(self, x):
    angles = (0.9 * x.tanh()).unsqueeze(-1).expand(-1, -1, 6).acos()
    angles *= self.orders
    return self.summed(angles.cos())


def bernstein(self, x):
    x = (x - x.min()) / (x.max() - x.min())
    return self.summed(
        torch.stack(
            [math.comb(5, k) * x**k * (1 - x) ** (5 - k) if 0 < k < 5 else (x if k else 1 - x) ** 5 for k in range(6)],
            2,
        )
    )


def taylor(self, x):
    x, y = x.tanh().unsqueeze(1).expand(-1, 3, -1), torch.zeros(len(x), 3, dtype=x.dtype)
    for n in range(6):
        y += (x**n * self.weight[:, :, n]).sum(-1)
    return y + self.widths[:3]


def filled_in_a_loop(self, x):
    features = x.new_empty(*x.shape, 6)
    for g in reversed(range(6)):
        features[..., g] = torch.exp(-(((x - self.centres[:, g]) / self.widths[g]) ** 2))
    return self.summed(features)


def moved_weight(self, x):
    self.weight = self.weight.to(x.device)
    return self.summed(self.bumps(x))


FUSED = {
    "a sum for each power": taylor,
    "bumps filled in one by one": filled_in_a_loop,
    "sines and cosines stacked in turn": lambda m, x: m.summed(
        torch.stack([wave(k * x) for k in (1, 2, 3) for wave in (torch.cos, torch.sin)], -1)
    ),
    "a linear for each frequency": lambda m, x: sum(
        F.linear((x * 0.5 * k).sin(), m.weight[..., k], m.weight[:, 0, k]) for k in (5, 1, 2)
    ),
    "bumps joined one by one": lambda m, x: (
        torch.cat([(-((x - 0.4 * g) ** 2)).exp() for g in range(6)], 1) @ m.weight.permute(2, 1, 0).flatten(0, 1)
    ),
    "a loop over the inputs": lambda m, x: sum(
        (-((x[:, i : i + 1] - m.centres[i]) ** 2)).exp() @ m.weight[:, i].T for i in range(4)
    ),
    "addmm": lambda m, x: torch.addmm(m.widths[:3], m.bumps(x).flatten(1), m.weight.flatten(1).T),
    "uneven centres and widths": lambda m, x: m.summed(m.bumps(x)),
    "softmax": lambda m, x: m.summed(F.softmax(-0.7 * ((9 * x[..., None] - m.centres) / m.widths) ** 2, dim=-1)),
    "a weight moved to the input's device": moved_weight,
    "sech²": lambda m, x: m.summed(1 - torch.tanh((x[..., None] - m.centres) / m.widths * 0.7) ** 2),
    "scaled before it is shifted": lambda m, x: m.summed((-0.5 * (x[..., None] * m.widths + m.centres).square()).exp()),
    "sines with phases": lambda m, x: m.summed(torch.sin(math.pi * (x[..., None] - 0.3) * m.widths + m.centres)),
    "powers": lambda m, x: m.summed(x.tanh()[..., None] ** torch.arange(1, 7)),
    "a recurrence in place": in_place_recurrence,
    "Chebyshev by angles": chebyshev_by_angles,
    "Bernstein": bernstein,
    "matmul": lambda m, x: m.bumps(x).view(len(x), -1) @ m.weight.view(3, -1).T,
    "features first": lambda m, x: (m.weight.mT.flatten(1) @ m.bumps(x).permute(2, 1, 0).flatten(0, 1)).t(),
    "multiply and mean": lambda m, x: (m.bumps(x)[:, None] * m.weight / m.widths).sum(-1).mean(2),
    "einsum, then a sum": lambda m, x: -2 * torch.einsum("big,oig->boi", m.bumps(x), m.weight).sum(-1),
    "one curve for all inputs": lambda m, x: m.bumps(x).sum(1) @ m.weight[:, 0].T,
    "two bases added": lambda m, x: m.summed(m.bumps(x) - torch.cos(x[..., None] * m.orders)),
    "two bases joined": lambda m, x: m.summed(
        torch.cat([(x[..., None] * m.widths[:3]).cos(), (x[..., None] * m.widths[3:]).sin()], -1)
    ),
    "joined with the input": lambda m, x: F.linear(
        torch.cat([F.silu(x), m.bumps(x).flatten(1)], 1), torch.cat([m.weight[..., 0], m.weight.flatten(1)], 1)
    ),
    "a slice of the weight for each basis": lambda m, x: sum(
        torch.einsum("big,oig->bo", wave(x[..., None] * m.widths[:3]), m.weight.view(3, 4, 2, 3)[:, :, k])
        for k, wave in ((-1, torch.cos), (0, torch.sin))
    ),
    "slices that overlap": lambda m, x: sum(
        torch.einsum("big,oig->bo", wave(x[..., None] * m.widths[:3]), m.weight[..., k : k + 3])
        for k, wave in ((0, torch.cos), (2, torch.sin))
    ),
    "groups": lambda m, x: torch.einsum(
        "bkig,okig->bko", m.bumps(x).unflatten(1, (2, 2)), m.weight.unflatten(1, (2, 2))
    ),
}
STORED = {
    "a gate between": lambda m, x: m.summed(m.bumps(x) * x.sigmoid()[..., None]),
    "a function of each edge": lambda m, x: torch.einsum("big,oig->boi", m.bumps(x), m.weight).tanh().sum(-1),
    "a norm between": lambda m, x: m.summed(F.layer_norm(m.bumps(x), (6,))),
    "a constant added": lambda m, x: m.summed(m.bumps(x) + 1),
    "a low rank": lambda m, x: (m.bumps(x) * m.weight[0]).sum(-1) @ m.weight[..., 1].T,
}


@pytest.mark.parametrize("name", [*FUSED, *STORED])
def test_it_goes_by_what_is_computed(name, kernel_calls):
    original, model, report = pair(lambda: Written({**FUSED, **STORED}[name]))
    assert report.swapped == [""] and ("fused" if name in FUSED else "stored") in report.entries[0].note
    for rows in (40, 23):
        kernel_calls.clear()
        assert_as_accurate(model, original, torch.randn(rows, 4))
        assert bool(kernel_calls["forward"]) == (name in FUSED) != bool(kernel_calls["expand"])
        for layer in (model, original):  # nothing was copied out of the layer
            layer.centres.data.mul_(1.3), layer.widths.data.add_(0.2), layer.orders.data.add_(1)
    torch.testing.assert_close(model(x := torch.randn(1, 4).abs()), original(x))


@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        (1, {"stride": 2}),
        (2, {"groups": 2, "dilation": (2, 1), "bias": False}),
        (2, {"kernel_size": (2, 3), "padding": "same"}),
        (2, {"padding_mode": "reflect"}),
        (3, {"padding": 0}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(rank, settings, kernel_calls, monkeypatch):
    monkeypatch.setattr(convolution, "_CHUNK_ON_CPU", 1)
    original, model, report = pair(lambda: ConvolutionStandIn(4, 6, rank=rank, **settings))
    assert ("stored" if "padding_mode" in settings else "convolved") in report.entries[0].note
    assert_as_accurate(model, original, torch.randn(3, 4, *[7, 6, 5][:rank]))
    assert kernel_calls["expand"] and (kernel_calls["contract"] or kernel_calls["gradients"])


@pytest.mark.parametrize(
    ("build", "joined"),
    [
        (lambda: EfficientKANStandIn(4, 3), (True, False)),
        (lambda: FastKANStandIn(4, 3, norm=False), (True, True)),
        (lambda: FastKANStandIn(4, 3), (False, False)),
        (lambda: Written(lambda m, x: m.widths[None, :3] + m.summed(m.bumps(x))), (False, True)),
        (lambda: Written(lambda m, x: m.summed(m.bumps(x)) + F.silu(x) @ m.centres[:, :3]), (True, False)),
        (lambda: Written(lambda m, x: (y := m.summed(m.bumps(x))) + m.widths[:3] + y.sin()), (False, False)),
    ],
)
def test_a_silu_branch_of_the_same_input_and_a_bias_join_the_kernel(build, joined, backend, monkeypatch):
    (original, model, _), seen, stacked = pair(build), set(), runtime.stacked

    def watched(x, grids, parameters, backend):
        seen.add(tuple(parameter is not None for parameter in parameters[1:]))
        return stacked(x, grids, parameters, backend)

    monkeypatch.setattr(runtime, "stacked", watched)
    assert_as_accurate(model, original, torch.randn(2, 30, 4))
    assert seen == {joined}


@pytest.mark.parametrize("name", ["a slice of the weight for each basis", "two bases joined"])
def test_no_slice_of_a_weight_gets_a_whole_gradient(name, backend):
    _, model, _ = pair(lambda: Written(FUSED[name]))
    y = model(torch.randn(9, 4)).sum()
    with torch.profiler.profile() as profile:
        y.backward()
    names = {event.name for event in profile.events()}
    assert "aten::cat" in names and not names & {"aten::slice_backward", "aten::select_backward"}


def test_a_basis_and_its_weight_in_a_sequential(kernel_calls):
    original, model, report = pair(
        lambda: nn.Sequential(FastKANStandIn(3, 2).rbf, nn.Flatten(), nn.Linear(24, 2)), torch.rand(5, 3)
    )
    assert report.swapped == [""] and not report.skipped
    assert_as_accurate(model, original, torch.randn(9, 3))
    assert kernel_calls["forward"]


def test_examples_show_calls_that_cannot_be_guessed(backend):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = Written(None), nn.BatchNorm1d(3)
            self.layer.__class__ = type(
                "Gained", (Written,), {"forward": lambda m, x, *, gain: gain * m.summed(m.bumps(x))}
            )

        def forward(self, x):
            self.seen = x
            return self.norm(self.layer.forward(x, gain=2.0))

    original, model, report = pair(Block, torch.rand(5, 4))
    assert report.swapped == ["layer"] and not hasattr(model, "seen") and model.training
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    torch.testing.assert_close(model(x := torch.rand(9, 4)), original(x))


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
    with pytest.warns(UserWarning, match="torch.func"):
        torch.testing.assert_close(torch.func.jacfwd(model)(x), torch.func.jacfwd(original)(x))
    assert model(x[:0]).shape == (0, 3)


def test_a_layer_that_refers_to_itself_is_freed(backend):
    layer = Written(None)
    layer.function = lambda m, x, own=layer: own.summed(own.bumps(x))
    assert accelerate(layer).swapped and layer(torch.rand(5, 4)).shape == (5, 3)
    collected = weakref.ref(layer)
    del layer
    gc.collect()
    assert collected() is None


def test_a_subclass_a_shared_layer_and_inference_mode(kernel_calls):
    shared = type("Subclass", (EfficientKANStandIn,), {})(3, 3)
    model, x, v = nn.Sequential(shared, shared), torch.rand(5, 3), torch.rand(5, 3)
    expected = value_and_gradients(model, x, v)
    with torch.inference_mode():
        assert accelerate(model).swapped == ["0"]
        torch.testing.assert_close(model(x), expected[0])
    torch.testing.assert_close(value_and_gradients(model, x, v), expected)
    assert len(kernel_calls["gradients"]) == 2


@pytest.mark.parametrize("layer", [partial(EfficientKANStandIn, intervals=100), PolynomialStandIn, FourierStandIn])
@pytest.mark.parametrize("form", ["autocast", "bfloat16", "bfloat16 parameters under autocast", "float64"])
def test_other_precisions(layer, form, kernel_calls):
    original, model, _ = pair(lambda: layer(6, 5))
    dtype = {"autocast": torch.float32, "float64": torch.float64}.get(form, torch.bfloat16)
    for network in (original, model):
        for tensor in (*network.parameters(), *([] if "parameters" in form else network.buffers())):
            tensor.data = tensor.data.to(dtype)
    x = torch.randn(200, 6).to(dtype)
    exact = copy.deepcopy(original).double()(x.double())
    with torch.autocast("cpu", enabled="autocast" in form):
        result, own = model(x), original(x)
    assert result.dtype == own.dtype and kernel_calls["forward"]
    assert (result - exact).norm() <= (1.2 if own.itemsize == 2 else 4) * (own - exact).norm() + 1e-14 * exact.norm()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("layer", "space"),
    [
        (EfficientKANStandIn, ()),
        (FastKANStandIn, ()),
        (partial(PolynomialStandIn, trained=True), ()),
        (ConvolutionStandIn, (5, 6)),
    ],
)
def test_the_kernels_run_under_the_compiler(layer, space, dynamic, kernel_calls):
    original, model, _ = pair(lambda: stack(layer, [4, 3, 3]))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (8, 9):
        x, v = torch.randn(rows, 4, *space), torch.randn(rows, 3, *space)
        kernel_calls.clear()
        results = [
            torch.autograd.grad(m(x), [p for p in m.parameters() if p.requires_grad], v) for m in (compiled, original)
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        assert len(kernel_calls["forward"] or kernel_calls["expand"]) >= 2


@pytest.mark.parametrize(
    ("layer", "space", "compiled"),
    [
        (partial(PolynomialStandIn, trained=True), (), False),
        (PolynomialStandIn, (), True),
        (ConvolutionStandIn, (2, 2), False),
    ],
)
def test_small_calls_of_cheap_bases_run_their_own_code(layer, space, compiled, kernel_calls):
    original, model, _ = pair(lambda: layer(64, 2))
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for rows in (8, 4000, 9):
        kernel_calls.clear()
        torch.testing.assert_close(run(x := torch.randn(rows, 64, *space)), original(x))
        assert bool(kernel_calls["forward"] or kernel_calls["expand"]) == (rows == 4000)


def test_convolutions_with_few_features_for_their_outputs_count_as_small_calls(kernel_calls):
    for outputs in (2, 64):
        original, model, _ = pair(partial(ConvolutionStandIn, 4, outputs, kernel_size=1, padding=0))
        kernel_calls.clear()
        torch.testing.assert_close(model(x := torch.randn(48, 4, 32, 32)), original(x))
        assert bool(kernel_calls["expand"]) == (outputs == 2)


def test_derivatives_sweep_through_the_kernels(kernel_calls, recwarn):
    original, model, _ = pair(lambda: nn.Sequential(EfficientKANStandIn(2, 4), PolynomialStandIn(4, 1)))
    x = torch.rand(30, 2)
    result = derivatives(model, x)
    assert len(kernel_calls["forward"]) == 2 and not kernel_calls["gradients"] and not recwarn.list
    torch.testing.assert_close(tuple(result), tuple(derivatives(original, x)))


def test_pykans_edges_are_computed_only_when_read(kernel_calls):
    original, model, _ = pair(lambda: kan.KANLayer(3, 4))
    x = torch.randn(20, 3)
    results, expected = model(x), original(x)
    assert not kernel_calls["expand"]
    losses = [torch.stack([y.square().sum() for y in ys]).sum() for ys in (expected, model(x))]
    torch.testing.assert_close(
        *[torch.autograd.grad(loss, layer.coef) for loss, layer in zip(losses, (original, model), strict=True)]
    )
    model.coef.data.zero_(), x.zero_()  # they are those of the call, whatever has changed since
    torch.testing.assert_close([y.clone() for y in results], list(expected))

    class Through(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, y: y + 0), staticmethod(lambda ctx, v: v)

    with pytest.raises(RuntimeError, match="on demand"):
        Through.apply(model(x)[2]).sum().backward()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(20, 4, 3).data = model(x)[2]


@pytest.mark.parametrize("widths", [(3, 4), (5, 1), (1, 4)])
def test_pykans_loop_over_symbolic_edges_runs_as_one(widths, backend):
    original, model, report = pair(lambda: kan.Symbolic_KANLayer(*widths))
    assert report.swapped == [""] and "loop" in report.entries[0].note
    x, (mask, affine) = torch.randn(20, widths[0]), (torch.rand_like(x) for x in (model.mask, model.affine))
    for edges in ([], [(0, 0)], itertools.product(*map(range, widths))):
        results, edges = [], list(edges)
        for layer in (model, original):
            for edge in edges:
                layer.fix_symbolic(*edge, "sin")
            layer.mask.data, layer.affine.data = mask, affine
            with torch.profiler.profile() as profile, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # edges with different functions may not be worth rolling
                y, by_edge = layer(given := x.clone().requires_grad_())
            results.append([y, by_edge, *torch.autograd.grad(y.sum() + by_edge.std(), [given, layer.affine])])
            products = sum(event.name == "aten::mul" for event in profile.events())
            assert len(edges) == 1 or (products <= 4) == (layer is model)
        torch.testing.assert_close(*results)


def test_a_basis_of_its_own_beside_a_layer_inside_it(kernel_calls):
    def build():
        outer = Written(lambda m, x: m.summed(m.bumps(m.inner(x))))
        outer.inner = EfficientKANStandIn(4, 4)
        return outer

    original, model, report = pair(build)
    assert (report.swapped, report.skipped) == ([""], [])
    torch.testing.assert_close(model(x := torch.randn(9, 4)), original(x))
    assert len(kernel_calls["forward"]) == 2
    (model := build()).centres.requires_grad_()
    assert "another part stays as it is, since its features have trained" in str(accelerate(model))
    (model := build()).function = lambda m, x: m.inner(x) @ m.weight[..., 0].T
    assert [entry.name for entry in accelerate(model).entries] == ["inner"]


@pytest.mark.filterwarnings("ignore:std\\(\\)", "ignore:Converting a tensor")
def test_pykan_goes_on_working_whole(kernel_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.linalg, "lstsq", partial(torch.linalg.lstsq, driver="gelsd"))  # the default can give NaN
    model = kan.KAN([2, 1], grid=5, seed=1)
    data = kan.create_dataset(lambda x: torch.sin(2 * x[:, :1]) + x[:, 1:] ** 2, n_var=2, train_num=200, test_num=50)
    assert accelerate(model).swapped == ["act_fun.0"]
    assert model.fit(data, steps=6, lamb=1e-4)["test_loss"][-1] < 1e-2
    kernel_calls.clear()
    torch.testing.assert_close(model(data["test_input"]), data["test_label"], rtol=0, atol=5e-2)
    assert kernel_calls["forward"]
    model.plot()
    model = model.prune()
    model.auto_symbolic(lib=["sin", "x^2"], verbose=0)
    formula = str(model.symbolic_formula(var=["x", "y"])[0][0])  # with no names, pykan fails on today's Python
    assert "sin" in formula and "**2" in formula


def test_a_convolution_and_its_head_are_both_listed(backend):
    model = nn.Sequential(ConvolutionStandIn(4, 6), nn.Flatten(), FastKANStandIn(6, 2), ConvolutionStandIn(2, 2))
    model[3].bumps.grid.requires_grad_()
    report = accelerate(model)
    assert (report.swapped, report.skipped) == (["0", "2"], ["3"]) and "bumps.grid" in report.entries[2].note


def test_finding_nothing_warns(backend):
    attention = type(
        "Block", (nn.TransformerEncoderLayer,), {"forward": lambda m, x: nn.TransformerEncoderLayer.forward(m, x)}
    )
    with pytest.warns(UserWarning, match="no layer"):
        assert not accelerate(nn.Sequential(nn.Linear(2, 8), attention(8, 2, 16))).entries
