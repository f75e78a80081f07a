"""The layer inside training programs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from pukan_triton import PUKAN, PUKANLayer

from .accuracy import assert_layer_right, reference_twin, value_and_gradients
from .processes import run_python


@pytest.fixture
def layer(backend, device):
    return PUKANLayer(3, 2, 5, init="fan_in", backend=backend, device=device)


def test_auto_takes_the_kernels():
    assert PUKANLayer(2, 2).backend_for(torch.rand(1, 2)) == "native", "the CPU kernels did not load"


def test_backward_repeats_to_the_bit(backend, device):
    rows, repeats = (200, 2) if backend == "triton" and device.type == "cpu" else (5000, 20)
    layer = PUKANLayer(16, 16, 4, backend=backend, device=device)
    x, v = torch.rand(2, rows, 16, device=device)
    first = value_and_gradients(layer, x, v)
    for _ in range(repeats):
        torch.testing.assert_close(value_and_gradients(layer, x, v), first, rtol=0, atol=0)


@pytest.mark.gpu
def test_two_processes_give_equal_bits():
    code = """
import torch, pukan_triton
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = pukan_triton.PUKANLayer(9, 5, device=device)
layer(torch.rand(9000, 9, device=device)).square().sum().backward()
print(layer.weight.grad.tolist())"""
    assert run_python("-c", code) == run_python("-c", code)


def test_lbfgs_fits_an_edge(backend, device):
    layer = PUKANLayer(1, 1, 8, backend=backend, device=device)
    x = torch.linspace(0, 1, 30, device=device).unsqueeze(1)
    optimiser = torch.optim.LBFGS(layer.parameters(), line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        error = (layer(x) - x.sin()).square().mean()
        error.backward()
        return error

    optimiser.step(loss)
    assert loss() < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, layer, device):
    x = torch.rand(6, 3, device=device, requires_grad=True)
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    expected = value_and_gradients(reference_twin(layer), x, torch.ones(6, 2, device=device))
    torch.testing.assert_close([x.grad, layer.weight.grad], expected[1:])


def test_training_follows_inference_mode(layer, device):
    with torch.inference_mode():
        y = layer(torch.rand(6, 3, device=device))
    assert y.is_inference()
    assert_layer_right(layer, torch.rand(6, 3, device=device))


def test_frozen_weights(layer, device):
    layer.requires_grad_(False)
    x = torch.rand(6, 3, device=device, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(reference_twin(layer)(x).sum(), x)[0])
    assert layer.weight.grad is None


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)])
def test_reparametrised_weights(wrap, layer, device):
    x, v, twin = torch.rand(6, 3, device=device), torch.rand(6, 2, device=device), reference_twin(layer)
    torch.testing.assert_close(value_and_gradients(wrap(layer), x, v), value_and_gradients(wrap(twin), x, v))
    layer.load_state_dict(twin.state_dict())


@pytest.mark.gpu
def test_first_calls_from_several_threads():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, batches = PUKANLayer(7, 9, 11, device=device), torch.rand(8, 3000, 7, device=device)
    v = torch.rand(3000, 9, device=device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: value_and_gradients(layer, x, v), batches))
    torch.testing.assert_close(results, [value_and_gradients(layer, x, v) for x in batches])


def test_a_forked_worker_can_use_the_layer():
    layer, x = PUKANLayer(16, 16).requires_grad_(False), torch.rand(2, 5000, 16)
    expected = layer(x)  # starts the thread pool before the fork
    loader = torch.utils.data.DataLoader(
        x, None, num_workers=1, collate_fn=layer, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(torch.stack(list(loader)), expected)


def test_building_a_layer_starts_nothing():
    code = """
import sys, torch, pukan_triton
torch.manual_seed(1)
a, b = pukan_triton.PUKAN([2, 3, 1]), pukan_triton.PUKAN([2, 3, 1])
assert not torch.equal(a.layers[0].weight, b.layers[0].weight) and not torch.cuda.is_initialized()
print([name for name in ("triton", "torch._dynamo", "matplotlib") if name in sys.modules])"""
    assert run_python("-c", code).strip() == "[]"


@pytest.mark.parametrize(("missing", "words"), [("_pukan_triton_cpu", "C++ compiler"), ("triton", None)])
def test_a_missing_part_costs_one_warning_at_most(missing, words):
    code = f"""
import sys, warnings, torch
sys.modules[{missing!r}] = None
import pukan_triton
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    pukan_triton.PUKAN([2, 3, 1])(torch.rand(4, 2)).sum().backward()
print(len(caught), *[warning.message for warning in caught])"""
    printed = run_python("-c", code)
    assert printed.startswith("1 ") and words in printed if words else printed.strip() == "0"


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._are_functorch_transforms_active",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._functorch.is_legacy_batchedtensor",
        "torch._C._will_engine_execute_node",
    ],
)
@pytest.mark.filterwarnings("ignore:pukan_triton uses its slower")
def test_a_missing_private_torch_name_costs_only_speed(name, monkeypatch):
    layer, (x, v) = PUKANLayer(30, 30, domain=(0, 1)), torch.rand(2, 300, 30)
    expected = value_and_gradients(layer, x, v)
    monkeypatch.delattr(name)
    torch.testing.assert_close(value_and_gradients(layer, x, v), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("symbol", ["torch_parallel_for", "pukan_has_sizes", "pukan_run"])
def test_a_library_that_lacks_a_symbol_falls_back_with_the_reason(symbol):
    code = f"""
import ctypes, warnings, torch, pukan_triton
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: find(library, name + "_gone" * (name == {symbol!r}))
with warnings.catch_warnings(record=True) as caught:
    pukan_triton.PUKAN([2, 3, 1])(torch.rand(4, 2)).sum().backward()
print(*[warning.message for warning in caught])"""
    assert f"undefined symbol: {symbol}" in run_python("-c", code)


def test_fit_domain_widens_constant_columns_and_refuses_bad_data():
    x = torch.tensor([[0.0, 3e9, 1], [0.0, 3e9, 2]])
    layer = PUKANLayer(3, 1).fit_domain(x)
    assert layer.domain == ((-0.5, 0.5), (1.5e9, 4.5e9), (1, 2)) and layer(x).isfinite().all()
    for bad, words in ((x[:0], "one row"), (x / torch.tensor([0, 1, 0]), r"\[0, 2\]"), (-x / 0, r"\[0, 1, 2\]")):
        with pytest.raises(ValueError, match=words):
            layer.fit_domain(bad)


def test_network_keywords_reach_the_right_layers():
    network = PUKAN([2, 3, 1], 7, domain=(-1, 1), hidden_domain=(-2, 2), scale=[1, 2], basis="matern32")
    assert [(layer.domain, layer.eps, layer.basis) for layer in network.layers] == [
        ((-1, 1), 1 / 6, "matern32"),
        ((-2, 2), 2 / 6, "matern32"),
    ]
    for keywords in ({"widths": [2]}, {"widths": [2, 1], "scale": [1, 2]}):
        with pytest.raises(ValueError, match=list(keywords)[-1]):
            PUKAN(**keywords)
