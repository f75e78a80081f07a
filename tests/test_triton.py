"""The Triton kernels against the reference: on a GPU where there is one, and otherwise in the interpreter."""

import pytest
import torch
import triton

from pukan_triton import PUKANLayer
from pukan_triton.back_ends import triton as back_end
from pukan_triton.back_ends.protocol import PLAIN, Wanted
from pukan_triton.back_ends.triton import kernels, launch, sums, tiles
from pukan_triton.bases import BASES

from .accuracy import assert_layer_right, exact_twin, value_and_gradients
from .primitives import FOURTH_ORDER, SECOND_ORDER, TERMS, check_triton, layer_with_branch

pytestmark = [pytest.mark.usefixtures("poisoned"), pytest.mark.parametrize("backend", ["triton"])]


@pytest.fixture(params=[0, 10**9], ids=["packed", "as it lies"])
def either_weight_layout(request, monkeypatch):
    monkeypatch.setattr(tiles, "PACK_FROM_ROWS", request.param)
    monkeypatch.setattr(launch, "_launches", {})


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("keywords", [{}, {"guard": 1e-12}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("terms", [SECOND_ORDER, FOURTH_ORDER], ids=["to third order", "to fifth order"])
def test_every_basis(basis, keywords, terms, device):
    check_triton(device, 30, 3, 5, 7, terms, basis=basis, **keywords)


@pytest.mark.parametrize("terms", TERMS, ids=str)
def test_a_window_narrower_than_the_grid(terms, device):
    check_triton(device, 30, 3, 5, 23, terms)


@pytest.mark.parametrize(("basis", "scale"), [("gaussian", 0.8), ("gaussian", 4), ("matern52", 4)])
def test_a_window_whose_centres_do_not_all_come_in_steps(basis, scale, device):
    check_triton(device, 30, 3, 5, 27, basis=basis, scale=scale)


def test_one_launch_adds_up_sums_of_any_sizes(device):
    kinds = (2, 1, torch.float32), (35, 300, torch.float16), (1, 5, torch.float32), (16, 128, torch.float32)
    split = [sums.split(torch.empty(size, dtype=dtype, device=device), parts) for parts, size, dtype in kinds]
    expected = [summands.random_(-9, 9).view(-1, len(total)).sum(0).to(total.dtype) for summands, total in split]
    sums.add_up([*split, sums.split(None, 3)])
    torch.testing.assert_close([total for _, total in split], expected, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", [Wanted(*flags) for flags in torch.eye(3).bool().tolist()], ids=str)
@pytest.mark.parametrize("outputs", [5, 130])
def test_each_gradient_alone(wanted, outputs, device):
    check_triton(device, 9, 3, outputs, 3, TERMS[2], wanted=wanted)


@pytest.mark.parametrize("outputs", [1, 17, 33, 65])  # one for each width of tile
@pytest.mark.parametrize(("dtype", "centres"), [(torch.float32, 3), (torch.bfloat16, 3), (torch.float16, 7)])
def test_every_tile_on_ragged_shapes(outputs, dtype, centres, device):
    check_triton(device, 131, 11, outputs, centres, dtype=dtype)


@pytest.mark.parametrize("outputs", [1, 17, 33, 65])
def test_every_tile_with_derivatives(outputs, device):
    check_triton(device, 67, 9, outputs, 3, TERMS[1])


def test_few_rows_split_the_inputs(device):
    check_triton(device, 3, 42, 5, 3, TERMS[1])
    check_triton(device, 3, 75, 5, 3, dtype=torch.float16)


@pytest.mark.parametrize(("terms", "dtype"), [(PLAIN, torch.bfloat16), (SECOND_ORDER, torch.float32)], ids=str)
@pytest.mark.parametrize("outputs", [5, 130])  # fused, and wide in several chunks
def test_both_routes_in_both_weight_layouts(terms, dtype, outputs, device, either_weight_layout, monkeypatch):
    monkeypatch.setattr(back_end, "WIDE", back_end.WIDE._replace(chunk=1))
    check_triton(device, 35, 3, outputs, 4, terms, dtype)


def test_a_tile_that_does_not_fit_steps_down_and_is_remembered(device, monkeypatch):
    refused = []
    monkeypatch.setattr(launch, "_launches", {})
    for kernel in (kernels.forward, kernels.gradients):

        def run(*args, run=kernel.run, **keywords):
            if keywords["num_stages"] > 1:
                refused.append(run)
                raise triton.OutOfResources(2, 1, "shared memory")
            return run(*args, **keywords)

        monkeypatch.setattr(kernel, "run", run)
    for _ in range(2):
        check_triton(device, 200, 3, 18, 3)  # with rows enough to split a sum
    assert len(refused) == 2 * tiles.LAST_STEP


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "centres"),
    [
        (torch.float32, 42, 5, 4),  # one kernel for both gradients, and the inputs split
        (torch.float16, 9, 20, 8),  # the branch in a product of its own
        (torch.float32, 3, 70, 9),  # several spans, and tiles of outputs
    ],
    ids=str,
)
def test_the_base_branch_and_bias(dtype, inputs, outputs, centres, device, either_weight_layout):
    assert_layer_right(*layer_with_branch(140 if inputs < 40 else 20, inputs, outputs, centres, dtype, device))


@pytest.mark.parametrize("keywords", [{}, {"guard": 1e-30}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("scale", [0.05, 0.99, 1, 6])
def test_the_gaussians_recurrence_keeps_each_features_digits(scale, keywords, device):
    """Even in the tails, and far outside the domain, where a walk from the wrong end would underflow."""
    layer = PUKANLayer(8, 1, 17, domain=(0, 16), scale=scale, backend="triton", device=device, **keywords)
    x = torch.cat([torch.arange(-56, 71.5, 0.25), torch.tensor([-1e8, 1e8])]).to(device).view(-1, 8)  # t is exact
    exact = exact_twin(layer).features(x.double())
    torch.testing.assert_close(
        layer.features(x).double(),
        exact,
        rtol=3e-5,
        atol=1e-7 if "guard" in keywords else 1e-30,
    )


def test_tf32_is_used_only_where_allowed(device, request):
    chip = tiles.nvidia_card((9, 0), 132, 227 * 1024)
    assert tiles.precision(torch.float32, chip) == "float32"
    request.getfixturevalue("tf32")
    assert tiles.precision(torch.float32, chip) == "tf32"
    layer, x = PUKANLayer(17, 65, 3, init="fan_in", backend="triton", device=device), torch.rand(131, 17, device=device)
    v = torch.rand(131, 65, device=device)
    results = value_and_gradients(layer, x, v)
    layer.backend = "reference"
    for result, exact in zip(results, value_and_gradients(layer.double(), x.double(), v.double()), strict=True):
        assert (result - exact).norm() < 2**-9 * exact.norm()
