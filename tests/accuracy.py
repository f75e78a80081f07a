"""Tolerances set by the reference's own rounding error."""

import copy

import torch

from pukan_triton import PUKANLayer, derivatives

# The most that any result may err by, as a share of its size. Without this, a wrong reference would excuse itself.
CAPS = {torch.float64: 1e-10, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_as_accurate(result, rounded, exact, what="result"):
    """`result` errs from `exact` (float64) by at most a small multiple of what `rounded`, the reference, does."""
    assert result.shape == exact.shape and result.dtype == rounded.dtype, what
    eps, cap = torch.finfo(result.dtype).eps, CAPS[result.dtype]
    result, rounded, exact = (tensor.detach().cpu().double() for tensor in (result, rounded, exact))
    # A few elements can make the reference exact by luck, so its error counts as at least two roundings.
    for name, norm in (("maximum", lambda e: e.abs().max()), ("RMS", lambda e: e.square().mean().sqrt())):
        error, allowed = norm(result - exact), 4 * max(norm(rounded - exact), 2 * eps * norm(exact))
        allowed = min(allowed, cap * norm(exact))
        assert error <= allowed, f"{what}: {name} error {error:.3g} exceeds {allowed:.3g}"


def reference_twin(model):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    for module in twin.modules():
        if isinstance(module, PUKANLayer):
            module.backend = "reference"
    return twin


def exact_twin(model):
    return reference_twin(model).double()


def assert_right(compute, model, *tensors):
    """The tensors that `compute(model, *tensors)` returns are as accurate as on the reference."""
    results, rounded = compute(model, *tensors), compute(reference_twin(model), *tensors)
    exact = compute(exact_twin(model), *[tensor.double() for tensor in tensors])
    for index, triple in enumerate(zip(results, rounded, exact, strict=True)):
        assert_as_accurate(*triple, f"result {index}")


def value_and_gradients(model, x, v):
    x = x.detach().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], v)]


def assert_layer_right(layer, x):
    assert_right(value_and_gradients, layer, x, torch.randn(*x.shape[:-1], layer.out_features).to(x))


def assert_sweep_right(network, rows, **request):
    """`derivatives` and its gradients, on inputs that have curvature of their own; and with no gradients."""

    def compute(network, x):
        model = [torch.sin, network]
        results = derivatives(model, x := x.detach().requires_grad_(), **request)
        with torch.no_grad():
            torch.testing.assert_close(derivatives(model, x, **request), results, rtol=0, atol=0)
        loss = sum(result.square().mean() for result in results)
        return [*results, *torch.autograd.grad(loss, [x, *network.parameters()])]

    assert_right(compute, network, torch.randn(rows, network.widths[0], device=network.layers[0].weight.device))
