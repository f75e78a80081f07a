"""Shapes, strides and bad arguments."""

import math
import os

import numpy as np
import pytest
import torch

from pukan_triton import PUKAN, PUKANLayer, pukan

from .accuracy import assert_layer_right, value_and_gradients


@pytest.fixture
def layer(backend, device):
    return PUKANLayer(5, 3, 6, init="fan_in", backend=backend, device=device)


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_leading_dimensions(leading, layer, device):
    assert_layer_right(layer, torch.rand(*leading, 5, device=device))


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_rows(leading, layer, device, poisoned):
    x = torch.rand(*leading, 5, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.shape == (*leading, 3) and x.grad.shape == x.shape and not layer.weight.grad.any()


VIEWS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    "expanded": lambda t: t[:1].expand_as(t),
    "negated lazily": lambda t: torch.complex(t, -t).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_equal_contiguous_copies(view, backend, device):
    def results(x, weight, v):
        y = pukan(x.requires_grad_(), weight.requires_grad_(), backend=backend)
        return y, torch.autograd.grad(y, (x, weight), v)

    views = [view(torch.rand(shape, device=device)) for shape in ((21, 5), (7, 5, 6), (21, 7))]
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in views]
    torch.testing.assert_close(results(*views), results(*copies))


def test_backward_leaves_its_inputs_alone_and_repeats(backend, device):
    layer = PUKANLayer(4, 4, 6, init="fan_in", backend=backend, device=device)
    x, v = torch.rand(9, 4, device=device, requires_grad=True), torch.randn(9, 4, device=device)
    kept = x.detach().clone(), v.clone()
    y = x + layer(x).relu_()
    y.backward(v, retain_graph=True)
    y.backward(v)
    assert torch.equal(x, kept[0]) and torch.equal(v, kept[1])
    expected = torch.autograd.grad(x + pukan(x, layer.weight, backend="reference").relu(), (x, layer.weight), 2 * v)
    torch.testing.assert_close((x.grad, layer.weight.grad), expected)


def test_edited_weights_are_seen(layer, device):
    x = torch.rand(9, 5, device=device)
    before = layer(x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(layer(x), 2 * before)


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_only_x_and_the_weight_are_saved(layer, device):
    x, saved = torch.rand(9, 5, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda packed: packed
    ):
        layer(x)
    assert saved == [x.data_ptr(), layer.weight.data_ptr()]


def test_an_in_place_base_activation_leaves_x_alone():
    layer, x = PUKANLayer(5, 3, base_activation=torch.nn.ReLU(inplace=True)), torch.randn(9, 5)
    kept = x.clone()
    value_and_gradients(layer, x, torch.ones(9, 3))
    assert torch.equal(x, kept)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (torch.rand(5, 4), ValueError, r"\(5, 4\).*5"),
        (torch.rand(()), ValueError, r"\(\).*5"),
        (torch.ones(2, 5, dtype=torch.int64), TypeError, "int64.*float32"),
        (torch.ones(2, 5, dtype=torch.complex64), TypeError, "complex64.*float32"),
        (torch.ones(2, 5, dtype=torch.float64), TypeError, "float64.*float32"),
        (torch.ones(2, 5, device="meta"), ValueError, "meta.*cpu"),
        (torch.ones(2, 5).to_sparse(), TypeError, "dense"),
        (np.ones((2, 5)), TypeError, "Tensor.*ndarray"),
    ],
)
def test_bad_inputs_name_both_sides(x, error, words):
    for model in (PUKANLayer(5, 3), PUKAN([5, 3, 1]), lambda x: pukan(x, torch.ones(3, 5, 4))):
        with pytest.raises(error, match=words):
            model(x)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("num_centers", [1, 2.5, True, 2**21]),
        ("in_features", [0, -1, 2.0, 2**25]),
        ("out_features", [0, 2**25]),
        ("scale", [0, -1, math.nan, math.inf, "wide", torch.ones((), requires_grad=True)]),
        ("domain", [(1, 1), (2, 1), (0, math.inf), (0, math.nan), [(0, 1)] * 3, (0, 1, 2), 1.0, []]),
        ("guard", [-1, math.nan, 1e-50]),
        ("basis", ["spline", None]),
        ("backend", ["cuda"]),
        ("init", ["zeros"]),
        ("normalize", ["yes"]),
        ("dtype", [torch.int32]),
        ("base_activation", ["silu", torch.nn.SiLU]),
    ],
)
def test_bad_arguments_are_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            PUKANLayer(**{"in_features": 2, "out_features": 2, name: value})


def test_domains_come_in_any_usual_form():
    pairs = ((0.0, 2.0), (1.0, 3.0))
    for form in (pairs, [[0, 2], [1, 3]], np.array(pairs), torch.tensor(pairs), list(torch.tensor(pairs))):
        assert PUKANLayer(2, 1, domain=form).domain == pairs
    assert PUKANLayer(2, 1, domain=(torch.tensor(0.0), np.float32(2))).domain == (0.0, 2.0)


def test_a_domain_that_float32_cannot_resolve_raises(backend, device):
    with pytest.raises(ValueError, match="domain.*float32"):
        PUKANLayer(1, 1, domain=(1e9, 1e9 + 1), backend=backend, device=device)(torch.ones(1, 1, device=device))


def test_a_named_back_end_that_cannot_serve_says_why():
    with pytest.raises(RuntimeError, match="triton.*float64"):
        pukan(torch.ones(1, 1).double(), torch.ones(1, 1, 2).double(), backend="triton")


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(2**25 + 3, 64, 1), (2**25 + 3, 1, 64)])
def test_more_than_two_billion_elements(rows, inputs, outputs, backend, device):
    if device.type == "cpu" and (backend == "triton" or "PUKAN_TEST_LARGE" not in os.environ):
        pytest.skip("needs a GPU, or 18 GiB and PUKAN_TEST_LARGE=1 for the CPU kernels")
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    layer = PUKANLayer(inputs, outputs, 2, init="fan_in", backend=backend, device=device)
    x, v = torch.rand(rows, inputs, device=device), torch.zeros(rows, outputs, device=device)
    v[-3:] = 1
    y, dx, dweight = value_and_gradients(layer, x, v)
    torch.testing.assert_close([y[-3:], dx[-3:], dweight], value_and_gradients(layer, x[-3:], v[-3:]))
