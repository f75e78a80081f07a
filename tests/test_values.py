"""Values and derivatives that break layers like this one, on every back end."""

import copy
import math

import pytest
import torch
from torch import nn

from pukan_triton import PUKAN, PUKANLayer, pukan

from .accuracy import assert_as_accurate, assert_layer_right, exact_twin

TAIL_RATES = {"gaussian": 1e9, "matern12": 2**0.5, "matern32": 6**0.5, "matern52": 10**0.5, "sech2": 2.0}
FAR = [1e7, -1e7, 1e20, -1e20, math.inf, -math.inf]


def edge(weights, backend, device, **keywords):
    layer = PUKANLayer(1, 1, len(weights), backend=backend, device=device, **{"domain": (0, 1), **keywords})
    with torch.no_grad():
        layer.weight.copy_(torch.as_tensor(weights))
    return layer


def by_order(layer, points, highest):
    """Row n is the n-th derivative at the points, by nested autograd."""
    x = torch.tensor(points, device=layer.weight.device, dtype=layer.weight.dtype).view(-1, 1).requires_grad_()
    rows = [layer(x)]
    for _ in range(highest):
        rows += torch.autograd.grad(rows[-1].sum(), x, create_graph=True)
    return torch.cat(rows, 1).T.detach().cpu()


def test_a_constant_edge_stays_constant_far_outside(backend, device):
    value, slope = by_order(edge([1.0] * 20, backend, device, scale=1), [1.28, 1.6, *FAR], 1)
    torch.testing.assert_close(value, torch.ones(8), rtol=0, atol=3e-7)
    torch.testing.assert_close(slope, torch.zeros(8), rtol=0, atol=1e-7)


def test_a_guard_gives_the_authors_decay(backend, device):
    rows = by_order(edge([1.0] * 20, backend, device, scale=1, guard=1e-12), [1.28, *FAR], 4)
    assert rows[0, 0] == pytest.approx(0.338, abs=1e-3)
    assert rows.isfinite().all() and not rows[:, 1:].any()


@pytest.mark.parametrize("basis", TAIL_RATES)
def test_far_inputs_reach_the_limit(basis, backend, device):
    weights = torch.randn(20)
    rows = by_order(edge(weights, backend, device, basis=basis, scale=1), FAR, 3)
    share = torch.softmax(-TAIL_RATES[basis] * torch.arange(20), 0)
    torch.testing.assert_close(rows[0], torch.stack([share.flip(0) @ weights, share @ weights]).repeat(3))
    assert rows.isfinite().all()


def test_gaussian_derivatives_to_fourth_order(backend, device):
    layer = edge([0.0, 0, 1, 0, 0], backend, device, domain=(-2, 2), scale=1, normalize=False)
    torch.testing.assert_close(by_order(layer, [0.5], 4)[:, 0], 0.7788007831 * torch.tensor([1.0, -1, -1, 5, 1]))


def test_second_derivative_includes_the_base_branch(backend, device):
    layer = edge(
        [0.0, 0, 1, 0, 0], backend, device, domain=(-2, 2), scale=1, normalize=False, base_activation=nn.SiLU()
    )
    nn.init.ones_(layer.base_weight)
    assert by_order(layer, [0.5], 2)[2, 0] == pytest.approx(-0.3375717561, abs=1e-6)


def test_matern_curvature_on_a_centre(backend, device):
    layer = edge([0.0, 1, 0], backend, device, basis="matern52", domain=(-1, 1), scale=1, normalize=False)
    assert by_order(layer, [0.0], 2)[2, 0] == pytest.approx(-10 / 3, abs=1e-5)


@pytest.mark.parametrize(("basis", "order"), [("matern12", 1), ("matern32", 3), ("cubic", 3)])
@pytest.mark.parametrize("num_centers", [5, 65])
def test_jumps_come_from_the_right_and_from_the_left_at_hi(basis, order, num_centers, backend, device):
    layer = edge(torch.randn(num_centers), backend, device, basis=basis, domain=(-0.3, 0.9))
    beside = by_order(exact_twin(layer), [-0.3 + 1e-12, 0.9 - 1e-12], order)[order]
    torch.testing.assert_close(by_order(layer, [-0.3, 0.9] * 20, order)[order, :2].double(), beside, rtol=1e-3, atol=0)
    layer = edge(torch.randn(num_centers), backend, device, basis=basis)
    beside = by_order(exact_twin(layer), [0.5 + 1e-12], order)[order]
    torch.testing.assert_close(by_order(layer, [0.5] * 40, order)[order, :1].double(), beside, rtol=1e-3, atol=0)


@pytest.mark.parametrize("keywords", [{}, {"basis": "matern32"}, {"basis": "cubic"}, {"normalize": False}], ids=str)
def test_nan_spoils_only_its_row(keywords, backend, device):
    layer = PUKANLayer(3, 2, 40, backend=backend, device=device, **keywords)
    x = torch.rand(40, 3, device=device)
    clean, others = layer(x), torch.arange(40) != 7
    x[7, 1] = math.nan
    y = layer(x.requires_grad_())
    y.sum().backward()
    assert y[7].isnan().all() and torch.equal(y[others], clean[others])
    assert x.grad[7, 1].isnan() and x.grad[others].isfinite().all() and layer.weight.grad.isnan().any()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "centres", "scale"),
    [(129, 3, 17, 3, None), (17, 17, 129, 2, None), (3, 2, 3, 200, None), (33, 3, 3, 17, 0.1), (33, 3, 3, 129, 20)],
)
def test_awkward_sizes_and_scales(rows, inputs, outputs, centres, scale, backend, device, poisoned, kernel_calls):
    layer = PUKANLayer(
        inputs, outputs, centres, scale=scale, domain=(0, 1), init="fan_in", backend=backend, device=device
    )
    assert_layer_right(layer, torch.rand(rows, inputs, device=device) * 1.4 - 0.2)
    assert kernel_calls["forward"]


def test_per_input_domains_with_base_branch_and_bias(backend, device):
    domain = [(-3, 1), (100, 104), (0, 0.01)]
    layer = PUKANLayer(3, 4, 6, domain=domain, base_activation=nn.Tanh(), bias=True, backend=backend, device=device)
    nn.init.normal_(layer.bias)
    lo, hi = torch.tensor(domain, device=device).T
    u = torch.rand(9, 3, device=device)
    x = lo + u * (hi - lo)
    expected = pukan(u, layer.weight, backend="reference") + x.tanh() @ layer.base_weight.T + layer.bias
    torch.testing.assert_close(layer(x), expected)
    assert_layer_right(layer, x)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_float64_never_passes_through_float32(backend):
    layer = PUKANLayer(3, 2, 40, scale=1.3, domain=(0.1, 0.7), init="fan_in", backend=backend, dtype=torch.float64)
    x = 0.1 + 0.6 * torch.rand(300, 3, dtype=torch.float64)
    distance = ((x - 0.1) / 0.6).unsqueeze(-1) - torch.linspace(0, 1, 40, dtype=torch.float64)
    expected = torch.einsum("big,oig->bo", torch.softmax(-((distance / layer.eps) ** 2), -1), layer.weight)
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_layers_keep_an_exact_grid(dtype, backend, device):
    layer = PUKANLayer(2, 3, 64, scale=1.3, domain=(0.1, 0.7), init="fan_in", backend=backend, device=device).to(dtype)
    assert (layer.scale, layer.domain) == (1.3, (0.1, 0.7))
    x = (0.1 + 0.6 * torch.rand(40, 2, device=device)).to(dtype)
    exact = exact_twin(layer)(x.double())
    assert_as_accurate(layer(x), exact.to(dtype), exact)
    assert_layer_right(layer, x)


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
def test_autocast_lowers_the_products_but_not_x(x_dtype, backend, device):
    layer = PUKANLayer(2, 3, 64, init="fan_in", bias=True, backend=backend, device=device)
    x = torch.rand(40, 2, device=device).to(x_dtype).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    twin = exact_twin(layer)
    exact = twin(x.detach().double())
    exact.sum().backward()
    assert (y.dtype, x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, x_dtype, torch.float32)
    assert_as_accurate(y, exact.bfloat16(), exact)
    assert_as_accurate(layer.weight.grad.bfloat16(), twin.weight.grad.bfloat16(), twin.weight.grad)


@pytest.mark.parametrize("rows", [3, 300])
def test_autocast_on_a_wide_layer_is_the_same_compiled(rows):
    layer, x = PUKANLayer(100, 200, 8, init="fan_in"), torch.rand(rows, 100)
    with torch.autocast("cpu"):
        y, compiled = layer(x), torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    exact = exact_twin(layer)(x.double())
    assert_as_accurate(y, exact.bfloat16(), exact)
    assert torch.equal(y, compiled)


def test_autocast_does_not_round_hidden_values(backend, device):
    network = PUKAN([2, 4, 4, 1], 64, init="fan_in", backend=backend, device=device)
    x = torch.rand(40, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = network(x)
    exact = copy.deepcopy(network)(x).double()
    assert_as_accurate(y, exact.bfloat16(), exact)


def test_an_overflow_reaches_the_grad_scaler(backend, device):
    layer = PUKANLayer(2, 3, 5, backend=backend, device=device)
    before, scaler = layer.weight.detach().clone(), torch.amp.GradScaler(device.type, init_scale=2.0**30)
    with torch.autocast(device.type, torch.float16):
        loss = layer(torch.rand(8, 2, device=device)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 1.0))
    scaler.update()
    assert torch.equal(layer.weight, before) and scaler.get_scale() == 2.0**29
