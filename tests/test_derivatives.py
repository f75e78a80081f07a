"""Higher derivatives: nested autograd, torch.func and `derivatives`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

from pukan_triton import PUKAN, PUKANLayer, derivatives, pukan
from pukan_triton.bases import BASES

from .accuracy import assert_as_accurate, assert_right, exact_twin, reference_twin

KERNELS = ["native", "triton"]


@pytest.fixture
def network(backend, device):
    return PUKAN([2, 3, 2], 5, init="fan_in", hidden_domain=(-1, 1), backend=backend, device=device)


@pytest.mark.parametrize("basis", BASES)
def test_the_rules_close_to_third_order_and_beyond(basis):
    function = partial(pukan, basis=basis, backend="native")
    x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, 2, 4, dtype=torch.float64, requires_grad=True)

    def gradients_of(function):
        def gradients(x, weight):
            loss = sum(result.sin().sum() for result in function(x, weight))
            return [0.1 * gradient for gradient in torch.autograd.grad(loss, (x, weight), create_graph=True)]

        return gradients

    for _ in range(4):
        assert torch.autograd.gradcheck(lambda *args, f=function: tuple(f(*args)), (x, weight), fast_mode=True)
        function = gradients_of(function)


def nested(model, x):
    """What `derivatives` returns, as users write it with autograd."""
    x = x.detach().requires_grad_()
    u = model(x)
    gradient = torch.stack([torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in u.T], 1)
    second = torch.zeros_like(gradient)
    for o in range(u.shape[1]):
        for k in range(x.shape[1]):
            second[:, o, k] = torch.autograd.grad(gradient[:, o, k].sum(), x, create_graph=True)[0][:, k]
    return u, gradient, second, second.sum(-1)


def trained_on(method, model, x):
    results = method(model, x)
    loss = sum(result.square().mean() for result in results)
    return [*results, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("method", [nested, derivatives])
def test_training_on_second_derivatives_stays_on_the_kernels(method, network, device, monkeypatch):
    x = torch.rand(20, 2, device=device)
    assert_right(partial(trained_on, method), network, x)
    monkeypatch.delattr("pukan_triton.back_ends.reference.features")
    trained_on(method, network, x)


def fourth_order_step(model, x, sweeps=False):
    if sweeps:
        u = derivatives(lambda x: derivatives(model, x).laplacian, x).laplacian
    else:
        u = model(x := x.detach().requires_grad_())
        for _ in range(4):
            (u,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return [u, *torch.autograd.grad(u.square().mean(), list(model.parameters()))]


@pytest.mark.parametrize(
    ("backend", "sweeps", "calls"), [("native", False, 53), ("native", True, 4), ("triton", True, 4)]
)
def test_training_on_fourth_derivatives_stays_on_the_kernels(backend, sweeps, calls, device, kernel_calls, monkeypatch):
    network = PUKAN([1, 3, 1], 6, scale=2, domain=(0, 1), init="fan_in", backend=backend, device=device)
    x = torch.rand(20, 1, device=device)
    assert_right(partial(fourth_order_step, sweeps=sweeps), network, x)
    kernel_calls.clear()
    monkeypatch.delattr("pukan_triton.back_ends.reference.features")
    fourth_order_step(network, x, sweeps)
    assert sum(map(len, kernel_calls.values())) == calls


@pytest.mark.parametrize("backend", KERNELS)
def test_unrequested_gradients_are_not_computed(network, device, kernel_calls):
    x = torch.rand(4, 2, device=device, requires_grad=True)
    nested(network, x)
    assert kernel_calls["gradients"] and not any(call[-1].weight for call in kernel_calls["gradients"])
    torch.autograd.grad(network(x).sum(), network.layers[0].weight, create_graph=True)
    assert [tuple(call[-1]) for call in kernel_calls["gradients"][-2:]] == [(True, False, False), (False, True, False)]


def layer(*sizes, **keywords):
    return PUKANLayer(*sizes, init="fan_in", dtype=torch.float64, **{"domain": (0, 1), **keywords})


class Doubled(PUKANLayer):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    model = layer(3, 2)
    model.register_forward_hook(lambda module, x, y: y.sin())
    return model


MODELS = {
    **{basis: partial(layer, 3, 2, basis=basis) for basis in BASES},
    "guard and domains": lambda: layer(3, 2, guard=1e-3, domain=[(0, 1), (-1, 2), (0.3, 0.5)]),
    "base branches": lambda: PUKAN([3, 4, 2], 6, base_activation=nn.SiLU(), bias=True, dtype=torch.float64),
    "sequence": lambda: nn.Sequential(
        nn.Tanh(), layer(3, 4), nn.SiLU(inplace=True), nn.Linear(4, 3).double(), layer(3, 2)
    ),
    "activations": lambda: nn.Sequential(
        nn.GELU(), nn.Sigmoid(), nn.Identity(), layer(3, 2, base_activation=torch.sin), nn.ReLU()
    ),
    "other activation": lambda: nn.Sequential(nn.GELU("tanh"), layer(3, 2)),
    "mixing activation": lambda: layer(3, 2, base_activation=nn.Softmax(-1)),
    "other module": lambda: nn.Sequential(nn.LayerNorm(3).double(), layer(3, 2)),
    "subclass": lambda: Doubled(3, 2, dtype=torch.float64),
    "hook": hooked,
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_derivatives_equal_nested_autograd(build):
    model, x = build(), torch.rand(9, 3, dtype=torch.float64) * 1.4 - 0.2
    expected = trained_on(nested, reference_twin(model), x)
    torch.testing.assert_close(trained_on(derivatives, model, x), expected, rtol=1e-9, atol=1e-9)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results = derivatives(model, x.clone())
        assert not any(result.requires_grad for result in results)
        torch.testing.assert_close(list(results), expected[:4], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("backend", ["native"])
def test_a_sweep_calls_each_layer_once(network, kernel_calls):
    derivatives([network, torch.tanh], torch.rand(4, 2)).laplacian.sum().backward()
    assert (len(kernel_calls["forward"]), len(kernel_calls["gradients"])) == (2, 2)


@pytest.mark.parametrize("place", ["a compiled wrapper", "every module"])
def test_derivatives_follow_a_hook_on(place):
    model, x = layer(3, 2), torch.rand(9, 3, dtype=torch.float64)
    expected, wrapper = 2 * derivatives(model, x).laplacian, torch.compile(model, backend="eager")
    register = wrapper.register_forward_hook if "wrapper" in place else nn.modules.module.register_module_forward_hook
    with register(lambda module, x, y: 2 * y):
        torch.testing.assert_close(derivatives(wrapper if "wrapper" in place else model, x).laplacian, expected)


def test_the_reference_in_chunks_equals_it_whole(monkeypatch):
    model, x = layer(3, 2, backend="reference"), torch.rand(50, 3, dtype=torch.float64)
    expected = trained_on(nested, model, x)
    monkeypatch.setattr("pukan_triton.back_ends.reference._CHUNK", 500)
    torch.testing.assert_close(trained_on(nested, model, x), expected)


def test_derivatives_of_plain_functions():
    x = torch.rand(5, 2)
    torch.testing.assert_close(derivatives(lambda x: x.square().sum(1), x).laplacian, torch.full((5, 1), 4.0))
    assert not derivatives(lambda x: 3 * x, x).second.any() and not derivatives(nn.Linear(2, 1), x).second.any()
    with pytest.raises(ValueError, match="points, inputs"):
        derivatives(nn.Tanh(), x[0])


@pytest.mark.parametrize("name", ["base branches", "sequence", "other module"])
def test_derivatives_under_compile(name):
    model, x = MODELS[name](), torch.rand(9, 3, dtype=torch.float64)
    compiled = torch.compile(derivatives, fullgraph=name != "other module", backend="aot_eager")
    torch.testing.assert_close(trained_on(compiled, model, x), trained_on(derivatives, model, x))


@pytest.mark.parametrize("name", ["base branches", "other module"])
def test_derivatives_of_a_compiled_model_and_under_checkpointing(name):
    model, x = MODELS[name](), torch.rand(9, 3, dtype=torch.float64)
    expected = trained_on(derivatives, model, x)
    torch.testing.assert_close(trained_on(partial(checkpoint, derivatives, use_reentrant=False), model, x), expected)
    torch.testing.assert_close(trained_on(derivatives, torch.compile(model, backend="aot_eager"), x), expected)
    model.compile(backend="aot_eager")
    torch.testing.assert_close(trained_on(derivatives, model, x), expected)


def test_float16_derivatives_overflow_only_where_the_result_does(backend, device):
    layer = PUKANLayer(2, 1, 20, domain=(0, 0.03), backend=backend, device=device).half()
    x = (0.03 * torch.rand(20, 2, device=device)).half()
    exact = derivatives(exact_twin(layer), x.double()).laplacian
    assert_as_accurate(derivatives(layer, x).laplacian, exact.half(), exact)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def batched_grads(model, x):
    y = model(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, y * y]).detach(), is_grads_batched=True)[0]


def vmapped_grad(model, x):
    y = model(x.requires_grad_())
    return vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(torch.stack([y, y * y]).detach())


def stacked_weights(model, x):
    stacked = {name: torch.stack([weight, -weight]) for name, weight in model.named_parameters()}
    return vmap(lambda weights: functional_call(model, weights, x))(stacked)


TRANSFORMS = {
    "jacfwd": lambda model, x: jacfwd(model)(x),
    "jacrev": lambda model, x: jacrev(model)(x),
    "jvp of jvp": lambda model, x: jvp(lambda x: jvp(model, (x,), (x,))[1], (x,), (x,))[1],
    "vmap(hessian)": lambda model, x: vmap(hessian(model))(x),
    "stacked weights": stacked_weights,
    "dual tensors": dual,
    "is_grads_batched": batched_grads,
    "vmap over grad": vmapped_grad,
    "vectorized hessian": lambda m, x: torch.autograd.functional.hessian(lambda x: m(x).sum(), x, vectorize=True),
    "compiled jacfwd": lambda model, x: torch.compile(jacfwd(model), backend="aot_eager")(x),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_never_give_zeros(transform, network, device):
    x = torch.rand(3, 2, device=device)
    result = transform(network, x.clone())
    torch.testing.assert_close(result, transform(reference_twin(network), x), rtol=1e-4, atol=1e-4)
    assert result.any() and network(x).isfinite().all()  # no wrapped tensor is left in a cache
