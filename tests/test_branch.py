"""The SiLU branch inside the kernels, under autocast and torch.compile."""

import pytest
import torch
from torch import nn

from pukan_triton import PUKANLayer

from .accuracy import assert_as_accurate, assert_right, exact_twin, reference_twin, value_and_gradients

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer_with_branch(outputs, backend="native", device="cpu", inputs=5, **keywords):
    keywords |= {"base_activation": nn.SiLU(), "bias": True, "backend": backend, "device": device}
    layer = PUKANLayer(inputs, outputs, 4, domain=(-2, 2), init="fan_in", **keywords)
    nn.init.normal_(layer.bias)
    return layer


def compiled(layer, backend="aot_eager"):
    """Only the layer under test is compiled, so its twins stay independent of this path."""
    return layer if layer.backend == "reference" else torch.compile(layer, fullgraph=True, backend=backend)


def penalised_slopes(layer, x, v):
    first = torch.autograd.grad(layer(x := x.detach().requires_grad_()), [x, *layer.parameters()], v, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), [x, layer.weight, layer.base_weight])


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("how", ["compiled", "both"])
def test_a_compiled_graph_holds_no_branch(backend, how, device):
    graphs, layer = [], layer_with_branch(3, backend, device)
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "both"):
        compiled(layer, lambda graph, inputs: graphs.append(graph.code) or graph)(torch.rand(9, 5, device=device))
    is_left_to_torch = backend == "native" and how == "both"  # whose kernels multiply in float32
    assert ("silu" in graphs[0]) == is_left_to_torch


@pytest.mark.parametrize(
    ("backend", "rows", "inputs", "outputs"),
    [("native", (2, 9), 5, 3), ("native", (3,), 100, 100), ("triton", (9,), 5, 3), ("triton", (9,), 5, 130)],
    ids=["native", "native with no stack", "triton", "triton with no stack"],
)
def test_compiled_values(backend, rows, inputs, outputs, device):
    x, v = (torch.randn(*rows, width, device=device) for width in (inputs, outputs))
    layer = layer_with_branch(outputs, backend, device, inputs)
    assert_right(lambda layer, x, v: value_and_gradients(compiled(layer), x, v), layer, x, v)


@pytest.mark.parametrize("trained", ["weight", "base_weight", "bias"])
def test_one_compiled_parameter_can_be_trained_alone(trained):
    def gradient(layer, x, v):
        parameter = getattr(layer.requires_grad_(False), trained).requires_grad_()
        return torch.autograd.grad(compiled(layer)(x), parameter, v)

    assert_right(gradient, layer_with_branch(3), torch.randn(9, 5), torch.randn(9, 3))


def test_compiled_with_no_rows_and_with_transposed_tensors():
    layer = layer_with_branch(3)
    layer.base_weight.data = torch.randn(5, 3).T
    for rows in (0, 9):
        x, v = torch.randn(5, rows).T, torch.randn(3, rows).T
        expected = value_and_gradients(reference_twin(layer), x, v)
        torch.testing.assert_close(value_and_gradients(compiled(layer), x, v), expected)


def test_a_graph_that_runs_eagerly_has_second_derivatives():
    x, v = torch.randn(9, 5), torch.randn(9, 3)
    assert_right(lambda layer, x, v: penalised_slopes(compiled(layer, "eager"), x, v), layer_with_branch(3), x, v)


def test_opcheck():
    layer, x = layer_with_branch(3), torch.randn(9, 5, requires_grad=True)
    arguments = *layer.parameters(), layer.grid_table, "gaussian", "native"
    torch.library.opcheck(torch.ops.pukan_triton.layer, (x, *arguments))
    with torch.no_grad():
        gradients = x, torch.randn(9, 3), [True, False, True], *arguments
        torch.library.opcheck(torch.ops.pukan_triton.layer_gradients, gradients, test_utils="test_faketensor")


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("wrapped", [lambda layer: layer, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("outputs", "dtype"), [(3, torch.float32), (3, torch.bfloat16), (130, torch.float32)], ids=str)
def test_values_under_autocast(wrapped, outputs, dtype, backend, device):
    layer, x = layer_with_branch(outputs, backend, device), torch.randn(140, 5, device=device).to(dtype)
    v = torch.randn(140, outputs, device=device).half()

    def lowered(layer):
        with torch.autocast(device.type, torch.float16):
            y = wrapped(layer)(leaf := x.detach().requires_grad_())
        gradients = torch.autograd.grad(y, [leaf, *layer.parameters()], v)
        assert y.dtype == torch.float16 and [each.dtype for each in gradients] == [dtype, *[torch.float32] * 3]
        return [y, *[each.half() if each.dtype == torch.float32 else each for each in gradients]]  # as they were made

    exact = value_and_gradients(exact_twin(layer), x.double(), v.double())
    for triple in zip(lowered(layer), lowered(reference_twin(layer)), exact, strict=True):
        assert_as_accurate(*triple)


@pytest.mark.parametrize("backend", ["triton"])
def test_autocast_leaves_the_branch_to_the_kernels_and_has_second_derivatives(backend, device, monkeypatch):
    layer, x, v = layer_with_branch(3, backend, device), *(torch.randn(9, n, device=device) for n in (5, 3))
    expected = penalised_slopes(reference_twin(layer), x, v)
    with torch.autocast(device.type, torch.float16):
        results = penalised_slopes(layer, x, v.half())
        monkeypatch.setattr("pukan_triton.functional.formula", None)
        assert layer(x).dtype == torch.float16
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() < 5e-3 * wanted.norm()
