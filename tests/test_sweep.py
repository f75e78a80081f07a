"""`derivatives` through ordinary code: the rules, what has none, and models that mix rows."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.stand_ins import EfficientKANStandIn, FastKANStandIn
from pukan_triton import PUKAN, PUKANLayer, accelerate, convert, derivatives
from pukan_triton.pde import sweep
from pukan_triton.pde.rules import curves

from .accuracy import reference_twin

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def a_lost_sweep_is_an_error():
    sweep._reported.clear()
    warnings.filterwarnings("error", "derivatives has no rule")


class Wrapped(nn.Module):
    """`code(self, x)`, with a network from 3 inputs to 3 outputs and a matrix at hand."""

    def __init__(self, code):
        super().__init__()
        self.code, self.matrix = code, nn.Parameter(torch.randn(3, 3, dtype=torch.float64))
        self.net = PUKAN([3, 2, 3], 5, domain=(-1, 2), hidden_domain=(-1, 1), init="fan_in", dtype=torch.float64)

    def forward(self, x):
        return self.code(self, x)


def by_hand(model, x):
    """The value, gradient and Hessian by nested autograd."""

    def slopes(column):
        return torch.autograd.grad(column.sum() + 0 * (x * x).sum(), x, create_graph=True)[0]

    x = x.detach().requires_grad_()
    u = model(x.clone()).reshape(len(x), -1)
    gradient = torch.stack([slopes(column) for column in u.T], 1)
    hessian = torch.stack([slopes(column) for column in gradient.flatten(1).T], 1)
    return u, gradient, hessian.view(*gradient.shape, -1)


def with_weight_gradients(results, model, keep=False):
    loss = sum((result * result.detach().cos()).sum() for result in results) + 0 * model.matrix.sum()
    return [*results, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True, retain_graph=keep)]


def assert_derivatives_right(model, x, derivatives=derivatives, requests=("default", "hessian", "laplacian")):
    twin = reference_twin(model)
    torch.manual_seed(1)
    u, gradient, hessian = by_hand(twin, x)
    second = hessian.diagonal(dim1=2, dim2=3)
    cases = {
        "default": ({}, (u, gradient, second, second.sum(2))),
        "hessian": ({"hessian": True}, (u, gradient, second, second.sum(2), hessian)),
        "laplacian": ({"laplacian": (0, 2)}, (u, gradient, second[..., ::2].sum(2))),
    }
    for keywords, expected in (cases[name] for name in requests):
        torch.manual_seed(1)
        results = with_weight_gradients(derivatives(model, x, **keywords), model)
        torch.testing.assert_close(results, with_weight_gradients(expected, twin, True), rtol=1e-8, atol=1e-8)


def points(count=5):
    return torch.rand(count, 3, dtype=torch.float64) * 0.8 + 0.1


def in_place(m, x):
    x -= 0.5
    u = m.net(x).reshape(-1, 3)
    u *= x.sin()
    u += 1
    u **= 2
    return F.silu(u.div_(2 + x).sub_(x, alpha=2), inplace=True).tanh_()


def through_aten(m, x):
    z = aten.native_layer_norm.default(aten.mul.Tensor(x, x), [3], m.matrix[0], None, 1e-3)[0]
    u = aten.addmm.default(m.matrix[1], m.net(aten._to_copy.default(z)), aten.t.default(m.matrix))
    u = aten.cat.default([aten.slice.Tensor(u, 1, 0, 2), aten.unsqueeze.default(aten.select.int(x, 1, -1), 1)], 1)
    u = aten.view.default(aten.permute.default(aten.expand.default(u, [2, -1, 3]), [1, 0, 2]).clone(), [-1, 2, 3])
    u = aten.sum.dim_IntList(aten._softmax.default(aten.silu.default(u), 2, False), [1])
    return aten.where.self(aten.gt.Scalar(u, 0.6), aten.pow.Tensor_Scalar(u, 3), aten.rsub.Scalar(u, 1))


def without_gradients(m, x):
    with torch.no_grad():
        gain = m.net(x) + x.mean(0)
    return gain * m.net(x) + x.detach() * x.data * x


def velocity(m, x):
    slopes = derivatives(m.net, x).gradient[:, 0]
    return torch.stack([slopes[:, 1], -slopes[:, 0]], 1)


MODULES = nn.Sequential(nn.ELU(0.5), nn.Dropout(0.3, True), nn.LeakyReLU(0.2, True), nn.Softplus(2), nn.Softmax(1))
SWEPT = {
    "hard constraint": lambda m, x: (x * (1 - x)).prod(1, keepdim=True) * m.net(x) + torch.sin(x[:, :1]),
    "scaled inputs": lambda m, x: m.net(2 * (x - m.matrix[0]) / (3 + m.matrix[1].detach()) - 1) / 3,
    "Fourier inputs": lambda m, x: m.net(torch.cat([(x @ m.matrix[:, :2]).sin(), torch.cos(x[..., 2:])], axis=-1)),
    "quotients": lambda m, x: m.net(x) / (1 + x) + 1 / x + m.matrix[0] / x[:, 1, None] - torch.div(x, 0.3).floor(),
    "powers": lambda m, x: (
        x ** m.net(x) + 2**x + x**-1.5 + x**0 + x**1 + x**3 + x ** m.matrix[0] + m.matrix[0].abs() ** x
    ),
    "columns": lambda m, x: torch.stack([a * b for a, b in zip(x.unbind(1), m.net(x).T, strict=True)], dim=1),
    "a long product": lambda m, x: torch.cat([x, m.net(x), x[:, :1]], 1).prod(-1),
    "one output": lambda m, x: m.net(x)[:, -1] * x[:, 0] - x.sum(axis=1) * x.square().mean(-1),
    "pieces": lambda m, x: torch.hstack([*m.net(x).split([1, 2], 1)[::-1], x.chunk(2, 1)[1], torch.ones_like(x)]),
    "lists of indices": lambda m, x: m.net(x[:, [2, 0, 0]])[:, torch.tensor([True, False, True])].narrow(1, -1, 1),
    "reordering": lambda m, x: m.net(x.flip(1).roll(1, 1)).cumsum(1).index_select(1, torch.tensor([2, 0])),
    "copies": lambda m, x: m.net(x[:, :1].repeat(1, 3) * x).repeat_interleave(2, dim=1) * x.tile((2,)),
    "columns stacked": lambda m, x: m.net(torch.column_stack([x[:, 1], x[:, ::2]])),
    "more axes": lambda m, x: m.net(x[:, None] * m.matrix).transpose(1, 2).flatten(1),
    "points inside": lambda m, x: m.net(x * m.matrix[:, None]).movedim(0, 2).mT.mean(1),
    "points folded": lambda m, x: m.net((x.reshape(-1, 1) * m.matrix[0]).sin()).view(len(x), -1),
    "symmetry": lambda m, x: (u := m.net(torch.cat([x, 1 - x])))[: len(x)] * u.chunk(2)[1],
    "matrix products": lambda m, x: (m.matrix @ x.T).T * (m.net(x) @ m.matrix[0])[:, None] + F.linear(x, m.matrix),
    "a product of jets": lambda m, x: (m.net(x)[:, :, None] @ x.sin()[:, None]).bmm(x.unsqueeze(2)).squeeze(2),
    "einsum": lambda m, x: torch.einsum("...i,ij,...j,...k->...k", m.net(x), m.matrix, x, x.exp()),
    "outer product": lambda m, x: torch.outer(m.net(x)[:, 0], m.matrix[0]).addcmul(x, x, value=2),
    "LayerNorm": lambda m, x: m.net(F.layer_norm(x, (3,), m.matrix[0], m.matrix[1])),
    "RMSNorm": lambda m, x: m.net(F.rms_norm(x, (3,), m.matrix[0])),
    "statistics": lambda m, x: (u := m.net(x)).softmax(1) * u.std(1, keepdim=True) + x.var(1, correction=0)[:, None],
    "BatchNorm in eval": lambda m, x: F.batch_norm(m.net(x), x.new_ones(3), x.new_ones(3) * 2, *m.matrix[:2]),
    "polar": lambda m, x: (
        torch.atan2(m.net(x)[:, 0], x[:, 1]) * x.norm(dim=1) + torch.linalg.norm(x.hypot(x * x), dim=-1)
    ),
    "branches": lambda m, x: torch.where(x > 0.5, m.net(x), 0.0).masked_fill(x > 0.8, 1) + x.square().where(x < 0.3, x),
    "extremes": lambda m, x: torch.maximum(x * x, m.net(x) + 0.3) * x.clamp(0.3, 0.6) * torch.min(x, m.matrix[0]),
    "periodic": lambda m, x: m.net(x % 0.4).lerp(x, x) * F.prelu(x - 0.5, m.matrix[0]),
    "dropout": lambda m, x: F.dropout(m.net(x), 0.3) * F.dropout(x, 0.3, training=False),
    "casts": lambda m, x: m.net(x.to(m.matrix).double().contiguous()) * m.matrix[0].type_as(x).expand_as(x),
    "features": lambda m, x: m.net.layers[0].features(x * x).flatten(1)[:, ::4],
    "modules": lambda m, x: MODULES(m.net(x)),
    "in place": in_place,
    "aten": through_aten,
    "no_grad and detach": without_gradients,
    "control flow": lambda m, x: m.net(x) if torch.is_tensor(x) and x.abs().max().item() < 2 and x.shape[1] == 3 else x,
    "checkpointing": lambda m, x: checkpoint(lambda x: m.net(x) * x, x.sin(), use_reentrant=False).tanh(),
    "a constant": lambda m, x: m.matrix[0].expand(len(x), 3),
    "a stream function": velocity,
    "a Laplacian": lambda m, x: derivatives(lambda x: x * m.net(x.sin()), x, laplacian=True).laplacian,
    "a Hessian": lambda m, x: derivatives(m.net, x, hessian=True).hessian[:, 0, 1] * x,
}
NESTED = ["hard constraint", "Fourier inputs", "quotients", "powers", "RMSNorm", "features", "in place"]


@pytest.mark.parametrize("name", SWEPT)
def test_a_sweep_equals_autograd_through(name):
    model, x = Wrapped(SWEPT[name]), points()
    before = x.clone()
    assert_derivatives_right(model, x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["hard constraint", "points folded", "symmetry", "matrix products", "a Laplacian"])
def test_a_count_of_points_that_equals_another_size(name, count):
    assert_derivatives_right(Wrapped(SWEPT[name]), points(count), requests=["hessian"])


@pytest.mark.parametrize("name", NESTED)
def test_one_sweep_inside_another_gives_fourth_derivatives_of(name):
    model, x = Wrapped(SWEPT[name]), points(2).requires_grad_()
    expected = (twin := reference_twin(model))(x.clone()).reshape(2, -1)[:, 0]
    for k in (0, 1, 2, 2):
        expected = torch.autograd.grad(expected.sum() + 0 * (x * x).sum(), x, create_graph=True)[0][:, k]
    result = derivatives(lambda x: derivatives(model, x, hessian=True).hessian[:, 0, 0, 1], x, laplacian=[2]).laplacian
    torch.testing.assert_close(with_weight_gradients([result[:, 0]], model), with_weight_gradients([expected], twin))


def test_no_points():
    assert derivatives(Wrapped(SWEPT["hard constraint"]), points(0), hessian=True).hessian.shape == (0, 3, 3, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["hard constraint", "in place", "no_grad and detach", "a Laplacian", "a constant"])
def test_a_sweep_without_gradients_gives_the_same(name, mode):
    model, x = Wrapped(SWEPT[name]), points()
    with mode():
        results = derivatives(model, x.clone())
    assert not any(result.requires_grad for result in results)
    torch.testing.assert_close(results, derivatives(model, x))


CURVES = [name for names in (*curves._CURVES, *curves._STEEP_CURVES) for name in names.split()]
SETTINGS = {
    "gelu": {"approximate": "tanh"},
    "softplus": {"beta": 3, "threshold": 4},
    "elu": {"alpha": 0.7},
    "celu": {"alpha": 0.7},
    "leaky_relu": {"negative_slope": 0.3},
    "hardtanh": {"min_val": 0.0, "max_val": 0.5},
}


@pytest.mark.parametrize("name", CURVES)
def test_each_curve_equals_autograd_also_at_its_kinks(name):
    function = getattr(F, name.replace("log_", "log"), None) or getattr(torch, name, None) or torch.special.expit
    x = torch.tensor([-7, -1, -0.6, 0, 0.3, 0.5, 0.8, 1, 1.7, 6, 8], dtype=torch.float64).unsqueeze(1)
    for keywords in ({}, SETTINGS.get(name, {})):
        expected = by_hand(lambda x, keywords=keywords: function(x, **keywords), x)
        results = derivatives(lambda x, keywords=keywords: function(x, **keywords), x)
        finite = (expected[0] + expected[1][..., 0] + expected[2][..., 0, 0]).isfinite()
        assert finite.sum() >= 3
        for result, wanted in zip(results, expected, strict=False):
            torch.testing.assert_close(result.flatten(1)[finite], wanted.flatten(1)[finite])


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: (x * (1 - x)).prod(1),
        lambda m, x: x.clamp(0, 1) * torch.maximum(x, 1 - x),
        lambda m, x: x.clamp(x.new_zeros(3), x.new_tensor([0, 0.5, 1])) + x.clamp_min(x.new_tensor(0.5)) * x,
        lambda m, x: x.clamp(1, 0) + x.clamp(0.5, 0.5) + x.clamp_max(0.5) * x + x.clamp(x.new_ones(3), x.new_zeros(3)),
        lambda m, x: x**2 + x**1 + x**0 + x**3 + x**2.5,
    ],
)
def test_points_on_a_boundary(code):
    assert_derivatives_right(Wrapped(code), torch.cartesian_prod(*[torch.tensor([0, 0.5, 1]).double()] * 3))


def test_an_infinite_slope_stays_in_its_own_input():
    u = derivatives(lambda x: x[:, 0] ** 3 + x[:, 1].sqrt() + x[:, 1] ** 1.5, torch.tensor([[2.0, 0.0]]))
    assert u.gradient.flatten().tolist() == [12, float("inf")] and u.second[0, 0, 0] == 12


class Steeper(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, through_numpy):
        return torch.from_numpy(x.detach().numpy() + 0) if through_numpy else x * 1

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


def changed_through_a_view(m, x):
    u = m.net(x) + 0
    u[:, 0].mul_(x[:, 1])
    return u


def changed_under_a_view(m, x):
    u = m.net(x) + 0
    views = u[:, :1], u.detach()
    u *= 2
    return views[0] * views[1]


def written_into(m, x):
    u = torch.zeros_like(x)
    u[:, 1:] = m.net(x)[:, :2]
    return u


def added_to_a_constant(m, x):
    u = torch.ones(len(x), 3, dtype=x.dtype)
    u.add_(m.net(x))
    return u


def piecewise(m, x):
    u, inside = x * x, x[:, 0] > 0.5
    return u.index_put((inside,), m.net(x[inside]))


def with_own_gradient(m, x):
    with torch.enable_grad():
        return torch.autograd.grad(m.net(x.requires_grad_()).sum(), x, create_graph=True)[0]


def ignoring_errors(m, x):
    try:
        return Steeper.apply(m.net(x), False)
    except Exception:
        return x


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    SCRIPTED = torch.jit._trace.trace(lambda x: x * x.sin(), points())

WITHOUT_RULE = {
    "`lgamma`": lambda m, x: m.net(x.lgamma()) * x,
    "`sort`": lambda m, x: m.net(x).sort(1).values,
    "`max`": lambda m, x: m.net(x).max(1)[0],
    "`flip`": lambda m, x: m.net(x.flip(0)).flip(0),
    "`getitem`": piecewise,
    "complex": lambda m, x: (m.net(x) * 1j).exp().real,
    "custom autograd Function": lambda m, x: m.net(Steeper.apply(x, False)),
    "custom autograd": lambda m, x: m.net(Steeper.apply(x, True)),
    "a custom": ignoring_errors,
    "in-place change of a view": changed_through_a_view,
    "`mul` in place": changed_under_a_view,
    "writing into a tensor": written_into,
    "`add` in place": added_to_a_constant,
    "`requires_grad` in place": with_own_gradient,
    "TorchScript": lambda m, x: SCRIPTED(m.net(x)),
    "torch.func": lambda m, x: torch.vmap(torch.dot)(m.net(x), x),
    "": lambda m, x: derivatives(lambda z: m.net(z) * x, x.detach()).laplacian,
}


@pytest.mark.parametrize("cause", WITHOUT_RULE)
def test_what_has_no_rule_is_right_and_is_named_once(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_derivatives_right(Wrapped(WITHOUT_RULE[cause]), points())
    messages = [str(warning.message) for warning in caught if "no rule" in str(warning.message)]
    assert cause in messages[0] and (len(messages) == 1 or not cause)


@pytest.mark.parametrize("after", [torch.sin, torch.lgamma])  # with a rule, and without
def test_training_through_layer_norm_is_right_where_autograds_is_not(after):
    def by_formula(u, weight):
        return (u - u.mean(1, keepdim=True)) / (u.var(1, keepdim=True, correction=0) + 1e-5).sqrt() * weight

    warnings.filterwarnings("ignore", "derivatives has no rule for `lgamma`")
    model, x = Wrapped(lambda m, x: after(5 + F.layer_norm(m.net(x), (3,), m.matrix[0]))), points()
    results = with_weight_gradients([derivatives(model, x, hessian=True).hessian], model)
    model.code = lambda m, x: after(5 + by_formula(m.net(x), m.matrix[0]))
    torch.testing.assert_close(results, with_weight_gradients(by_hand(model, x)[2:], model))


def test_a_custom_backward_counts_without_gradients_too():
    with torch.no_grad(), pytest.warns(match="custom autograd Function"):
        assert (derivatives(lambda x: Steeper.apply(x, False), points()).gradient.sum(2) == 2).all()


def test_numpy_is_not_taken_for_a_constant():
    with pytest.raises(RuntimeError, match="requires grad"):
        derivatives(lambda x: torch.from_numpy(x.numpy() ** 2), points())


MIXING = {
    "mean": lambda x: x - x.mean(0),
    "maximum": lambda x: x / x.max(),
    "one row": lambda x: x * x[2],
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(2, 0),
    "cumsum": lambda x: x.cumsum(0),
    "reshape": lambda x: x.T.reshape(-1, 3),
    "rotation": lambda x: torch.cat([x[1:], x[:1]]),
    "broadcast": lambda x: (x[:, :1] * x[:, 1]).sum(1),
    "attention": lambda x: (x @ x.T).softmax(1) @ x,
    "a matrix on the left": lambda x: torch.ones(len(x), len(x), dtype=x.dtype) @ x,
    "transpose": lambda x: x[:, :1].expand(-1, len(x)).T,
    "BatchNorm": nn.BatchNorm1d(3, dtype=torch.float64),
    "softmax": lambda x: x.softmax(0),
    "LayerNorm": lambda x: F.layer_norm(x, x.shape),
}


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_is_refused(name, count):
    with pytest.raises(ValueError, match="mixes rows"):
        derivatives(MIXING[name], points(count))


def test_what_a_hook_keeps_is_an_ordinary_value_afterwards():
    model, x, kept = Wrapped(SWEPT["hard constraint"]), points(), []
    model.net.register_forward_hook(lambda module, args, u: kept.extend([u, u.std(0), f"{u.mean():.1f}"]))
    derivatives(model, x)
    (u, spread, _), expected = kept, reference_twin(model.net).forward(x)
    torch.testing.assert_close([u + 0, copy.deepcopy(spread.detach())], [expected, expected.std(0)])
    assert type(u + 0) is torch.Tensor and torch.autograd.grad(spread.sum(), model.net.layers[0].weight)[0].any()
    with pytest.raises(RuntimeError, match="clone"):
        Steeper.apply(u, False)
    assert Steeper.apply(u.clone(), False).requires_grad
    torch.testing.assert_close(derivatives(lambda x: u * x, x).gradient, torch.diag_embed(expected))


def test_a_closure_over_the_points_is_a_constant_and_the_results_can_be_differentiated_in_them():
    x = points().requires_grad_()
    u = derivatives(lambda z: x * z**4, x)
    torch.testing.assert_close(u.laplacian, 12 * x**3)
    torch.testing.assert_close(torch.autograd.grad(u.laplacian.sum(), x)[0], 36 * x**2)


def test_only_training_chooses_a_domain():
    layer, x = PUKANLayer(3, 1, dtype=torch.float64), 5 + points(50)
    with torch.no_grad():
        derivatives(layer, x)
    assert not layer.domain_chosen
    derivatives(lambda x: layer(2 * x), x)
    assert 10 < layer.domain[0][0] < layer.domain[0][1] < 12


@pytest.mark.parametrize("backend", ["native"])
@pytest.mark.parametrize(("keywords", "channels"), [({}, 7), ({"hessian": True}, 10), ({"laplacian": True}, 5)])
def test_a_wrapped_network_makes_one_kernel_call_for_each_layer(keywords, channels, kernel_calls):
    derivatives(Wrapped(SWEPT["hard constraint"]), points(), **keywords).laplacian.sum().backward()
    assert [max(call[-1])[0] + 1 for call in kernel_calls["forward"]] == [channels] * 2
    assert len(kernel_calls["gradients"]) == 2


@pytest.mark.parametrize("library", [FastKANStandIn, EfficientKANStandIn])
@pytest.mark.parametrize("migrate", [accelerate, convert])
def test_a_sweep_goes_through_migrated_layers(migrate, library):
    original, x = nn.Sequential(library(3, 4), library(4, 2)).double(), points(200)
    model = copy.deepcopy(original)
    if migrate is accelerate:
        accelerate(model)
    else:
        original = model = convert(model, x)[0]
    results = derivatives(model, x[:9], hessian=True)
    torch.testing.assert_close((results.value, results.gradient, results.hessian), by_hand(original, x[:9]))


@pytest.mark.parametrize("laplacian", [[], [3], [0, -3], 1, None, [0.0], "0"])
def test_a_bad_list_of_inputs_is_refused(laplacian):
    with pytest.raises((TypeError, ValueError), match="laplacian must"):
        derivatives(torch.sin, points(), laplacian=laplacian)


def test_a_missing_hessian_says_how_to_ask_for_it():
    with pytest.raises(AttributeError, match="hessian=True"):
        derivatives(torch.sin, points()).hessian.sum()


def test_sweeps_in_two_threads_leave_the_compiler_on():
    traced, inside, may_leave = [], threading.Event(), threading.Event()
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: traced.append(graph) or graph)
    other = threading.Thread(target=derivatives, args=(lambda x: (inside.set(), may_leave.wait(), x)[2], points()))
    other.start(), inside.wait()
    derivatives(lambda x: (may_leave.set(), other.join(), x)[2], points())
    compiled(points())
    assert traced


COMPILED = ["Fourier inputs", "polar", "LayerNorm", "in place", "modules"]


@pytest.mark.parametrize("name", COMPILED)
def test_a_sweep_compiles_as_one_graph(name):
    torch.compiler.reset()
    compiled = torch.compile(derivatives, fullgraph=True, backend="eager")
    assert_derivatives_right(Wrapped(SWEPT[name]), points(), compiled, requests=["hessian"])


class Laplacian(Wrapped):
    def forward(self, x):
        return derivatives(lambda x: self.code(self, x), x).laplacian


@pytest.mark.parametrize("strict", [False, True])
def test_a_sweep_can_be_exported(strict):
    model, x = Laplacian(lambda m, x: x[:, :1] * (1 - x) / 2 * m.net(x)), points()
    torch.testing.assert_close(torch.export.export(model, (points(),), strict=strict).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_sweep_can_be_traced():
    model, x = Laplacian(SWEPT["hard constraint"]), points(8)
    torch.testing.assert_close(torch.jit._trace.trace(model, points())(x), model(x))


def test_a_compiled_sweep_serves_any_number_of_points():
    torch.compiler.reset()
    model = Wrapped(SWEPT["hard constraint"])
    compiled = torch.compile(derivatives, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in ((7, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            results = compiled(model, x := points(count), laplacian=(0, 2))
        expected = derivatives(model, x, laplacian=(0, 2))
        torch.testing.assert_close(with_weight_gradients(results, model), with_weight_gradients(expected, model))


@pytest.mark.parametrize(
    "name", ["`lgamma`", "custom autograd Function", "checkpointing", "columns", "a stream function"]
)
def test_what_the_compiler_cannot_sweep_runs_eagerly(name):
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "derivatives has no rule")
    model = Wrapped({**SWEPT, **WITHOUT_RULE}[name])
    assert_derivatives_right(model, points(), torch.compile(derivatives, backend="eager"), requests=["default"])
