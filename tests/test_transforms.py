"""torch.func on the kernels, in every nesting; and the warning where a named back end cannot serve."""

import itertools
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap

from bench.baselines import plain_network
from pukan_triton import PUKAN, PUKANLayer, derivatives

from .accuracy import assert_right, reference_twin


@pytest.fixture
def no_reference(monkeypatch):
    monkeypatch.delattr("pukan_triton.back_ends.reference.features")


def network(**keywords):
    return PUKAN([2, 3, 2], 5, domain=(0, 1), hidden_domain=(0, 1), init="fan_in", **keywords)


# Each turns a function of (x, weights) with a result shaped like x into another such function.
def pushed(f):
    return lambda x, w: jvp(f, (x, w), (x.cos(), [part.sin() for part in w]))[1]


def pulled(f):
    def new(x, w):
        y, backward = vjp(f, x, w)
        dx, dw = backward(y.cos())
        return dx + sum(part.sin().sum() for part in dw) / 10

    return new


def summed(f):
    return lambda x, w: grad(lambda x: f(x, w).sin().sum())(x)


def over_rows(f):
    return lambda x, w: vmap(f, (1, None), 1)(torch.stack([x, 1 - x], 1), w).prod(1)


def over_weights(f):
    return lambda x, w: vmap(f, (None, 0))(x, [torch.stack([part, -0.5 * part]) for part in w]).prod(0)


STEPS = (pushed, pulled, summed, over_rows, over_weights)
NESTINGS = [steps for depth in (1, 2, 3) for steps in itertools.product(STEPS, repeat=depth)]


@pytest.mark.parametrize("steps", NESTINGS, ids=lambda steps: "-".join(step.__name__ for step in steps))
def test_every_nesting_equals_plain_pytorch(steps, no_reference):
    ours = network(backend="native", dtype=torch.float64)
    x, results = torch.rand(2, 2, dtype=torch.float64, requires_grad=True), []
    for model in (ours, plain_network(ours.layers, -1)):
        names, weights = zip(*model.named_parameters(), strict=True)

        def function(x, weights, model=model, names=names):
            return functional_call(model, dict(zip(names, weights, strict=True)), x)

        for step in steps:
            function = step(function)
        y = function(x, list(weights))
        results.append([y, *[part.flatten() for part in torch.autograd.grad(y.sin().sum(), (x, *weights))]])
    assert results[0][0].all()
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


def per_sample_gradients(model, x, of=lambda model, x: model(x)):
    def loss(weights, row):
        return of(lambda x: functional_call(model, weights, x), row.unsqueeze(0)).square().sum()

    return list(vmap(grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


USES = {
    "jvp": lambda model, x: jvp(model, (x,), (x,)),
    "vmap": lambda model, x: [vmap(model)(x), vmap(lambda row: row * model(x[0]))(x)],
    "vmap(hessian)": lambda model, x: [vmap(hessian(model))(x)],
    "per-sample gradients": per_sample_gradients,
    "of a Laplacian": lambda model, x: per_sample_gradients(model, x, lambda f, x: derivatives(f, x).laplacian),
    "features": lambda model, x: [vmap(jacfwd(jacrev(model.layers[0].features)))(x)],
    "jacfwd of a sweep": lambda model, x: [jacfwd(lambda x: derivatives(model, x).laplacian.sum(0))(x)],
}


@pytest.mark.parametrize(
    ("name", "backend"), [*[(n, "native") for n in USES], *[(n, "triton") for n in list(USES)[:4]]]
)
def test_transforms_run_on_the_kernels(name, backend, device, monkeypatch):
    use, model, x = USES[name], network(backend=backend, device=device), torch.rand(7, 2, device=device)
    assert_right(use, model, x)
    monkeypatch.delattr("pukan_triton.back_ends.reference.features")
    use(model, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", ["jvp", "vmap", "vmap(hessian)"])
def test_transforms_without_gradients(use, mode):
    if mode is torch.inference_mode and use != "vmap" and torch.__version__ < "2.13":
        pytest.skip("this torch has no forward-mode AD in inference mode")
    model, x = network(), torch.rand(7, 2)
    with mode():
        results = USES[use](model, x)
        torch.testing.assert_close(results, USES[use](reference_twin(model), x), rtol=1e-4, atol=1e-4)
    assert not any(result.requires_grad for result in results)


def test_a_transform_respects_no_grad_inside_it():
    def product(model, x):
        with torch.no_grad():
            constant = model(x)
        return (constant * model(x)).sum()

    assert_right(lambda model, x: [jacrev(grad(lambda x: product(model, x)))(x)], network(), torch.rand(3, 2))


def test_vmap_over_no_rows():
    assert vmap(network())(torch.rand(4, 0, 2)).shape == (4, 0, 2)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


def dual_gradient(model, x):
    with forward_ad.dual_level():
        y = model(x.requires_grad_())  # on the kernels, since nothing has a tangent yet
        return forward_ad.unpack_dual(
            torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), y.detach()))[0]
        ).tangent


def ensemble(model, x):
    return vmap(lambda state: functional_call(model, state, x))(stack_module_state([model, model]))


def sixth_derivative(model, x):
    y = model(x.requires_grad_())
    for _ in range(6):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


ON_THE_REFERENCE = {
    "dual tensors": dual,
    "a dual gradient": dual_gradient,
    "functionalize": lambda model, x: functionalize(vmap(model))(x),
    "stacked grids": ensemble,
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "compiled jvp": lambda model, x: torch.compile(lambda x: jvp(model, (x,), (x,)), fullgraph=True, backend="eager")(
        x
    ),
    "compiled features": lambda model, x: torch.compile(model.features, fullgraph=True, backend="eager")(x),
    "order 6": sixth_derivative,
}


@pytest.mark.parametrize("name", ON_THE_REFERENCE)
def test_a_named_back_end_says_when_it_is_not_used(name):
    layer, x = PUKANLayer(2, 2, 5, domain=(0, 1), init="fan_in", backend="native").double(), torch.rand(3, 2).double()
    with pytest.warns(match="reference instead of 'native'"):
        result = ON_THE_REFERENCE[name](layer, x.clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "pukan_triton uses")
        torch.testing.assert_close(result, ON_THE_REFERENCE[name](reference_twin(layer), x.clone()))
        if name != "order 6":
            layer.backend = "auto"
            ON_THE_REFERENCE[name](layer, x.clone())


def test_a_gradient_with_no_memory_is_zero():
    x = torch.rand(5, 2, requires_grad=True)
    assert not torch.autograd.grad(network()(x).sgn().sum(), x)[0].any()
