"""What needs a real GPU: its timing, streams and graphs. `python -m bench.gpu_check` runs these first."""

import copy

import pytest
import torch

from bench.stand_ins import EfficientKANStandIn, FastKANStandIn
from examples import franke
from pukan_triton import PUKAN, PUKANLayer, accelerate, pukan

from .accuracy import assert_layer_right, value_and_gradients
from .primitives import check_triton

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton"]),
]


def test_the_papers_network_fits_frankes_function(kernel_calls):
    assert franke.main() < 1e-3 and kernel_calls["gradients"]


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(12, 1, 20), (16, 16, 64), (64, 64, 20), (128, 128, 8), (64, 512, 8)], ids=str)
def test_large_calls_repeat_to_the_bit(shape, precision, device, request):
    """A race shows only now and then, and only on a full chip."""
    if precision == "tf32":
        request.getfixturevalue("tf32")
    factory = {"device": device, "dtype": getattr(torch, precision, torch.float32)}
    layer = PUKANLayer(*shape, domain=(0, 1), init="fan_in", **factory)
    x, v = torch.rand(200_000, shape[0], **factory), 0.01 * torch.randn(200_000, shape[1], **factory)
    first = value_and_gradients(layer, x, v)
    for _ in range(50):
        torch.testing.assert_close(value_and_gradients(layer, x, v), first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(40000, 64, 64, 20), (5000, 128, 128, 8), (3000, 768, 192, 8)])
def test_long_sums_keep_their_accuracy(shape, dtype, device):
    check_triton(device, *shape, dtype=dtype)


def test_kernels_run_in_order_on_a_busy_side_stream(device):
    layer, (new, v) = PUKANLayer(12, 12, domain=(0, 1), device=device), torch.rand(2, 5000, 12, device=device)
    expected, x, stream = value_and_gradients(layer, new, v), torch.zeros_like(new), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on any other stream would read x before the copy
        results = value_and_gradients(layer, x.copy_(new), v)
    stream.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # the warm-up that capture needs
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


def test_a_graph_replays_the_function_that_was_loaded_after_its_capture(device):
    layer, (x, v) = PUKANLayer(12, 12, device=device), torch.rand(2, 1000, 12, device=device)
    graph, results = captured(lambda: value_and_gradients(layer, x, v))
    other = PUKANLayer(12, 12, scale=3, domain=(-1, 2), guard=1e-3, init="fan_in", device=device)
    layer.load_state_dict(other.state_dict())
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(results, value_and_gradients(other, x, v), rtol=0, atol=0)


def test_a_graph_of_the_functional_form_outlives_its_cache(device):
    x, weight = torch.rand(100, 3, device=device), torch.randn(2, 3, 5, device=device)
    graph, y = captured(lambda: pukan(x, weight, domain=(-1, 2)))
    for hi in range(3, 100):
        pukan(x, weight, domain=(-1, hi))
    graph.replay()
    assert torch.equal(y, pukan(x, weight, domain=(-1, 2)))


def test_reduce_overhead_follows_a_loaded_grid(device):
    layer, x = PUKANLayer(3, 2, 5, device=device), torch.rand(4, 3, device=device)
    graphed = torch.compile(layer, mode="reduce-overhead")
    for hi, v in enumerate(torch.rand(6, 4, 2, device=device), 1):
        torch.testing.assert_close(value_and_gradients(graphed, x, v), value_and_gradients(layer, x, v))
        layer.load_state_dict(PUKANLayer(3, 2, 5, domain=(0, hi)).state_dict())


def test_a_step_never_waits_for_the_gpu(device, request):
    network, x = PUKAN([2, 12, 1], domain=(0, 1), device=device), torch.rand(100, 2, device=device)
    network(x).sum().backward()
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    for buffer in network.buffers():
        buffer.copy_(buffer.clone())  # as DDP does
    network(x).sum().backward()
    assert network.layers[0].weight.grad is not None


@pytest.mark.parametrize("layer", [FastKANStandIn, EfficientKANStandIn])
def test_accelerate(layer, device, kernel_calls):
    original, (x, v) = layer(32, 32).to(device), torch.randn(2, 3000, 32, device=device)
    assert accelerate(model := copy.deepcopy(original)).swapped == [""]
    kernel_calls.clear()
    for y_and_dx in zip(*[value_and_gradients(m, x, v)[:2] for m in (model, original)], strict=True):
        torch.testing.assert_close(*y_and_dx, rtol=1e-4, atol=1e-4)
    assert kernel_calls["gradients"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu(device):
    assert_layer_right(PUKANLayer(12, 12, init="fan_in", device="cuda:1"), torch.rand(100, 12, device="cuda:1"))
