"""The Triton kernels against the reference: on a GPU where there is one, and otherwise in the interpreter."""

import pytest
import torch
import triton

from pukan_triton import PUKANLayer
from pukan_triton.back_ends import triton as back_end
from pukan_triton.back_ends.protocol import PLAIN, Wanted
from pukan_triton.back_ends.triton import kernels, launch, tiles
from pukan_triton.bases import BASES

from .accuracy import value_and_gradients
from .primitives import FOURTH_ORDER, SECOND_ORDER, TERMS, check_triton

pytestmark = [pytest.mark.usefixtures("poisoned"), pytest.mark.parametrize("backend", ["triton"])]


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("keywords", [{}, {"guard": 1e-12}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("terms", [SECOND_ORDER, FOURTH_ORDER], ids=["to third order", "to fifth order"])
def test_every_basis(basis, keywords, terms, device):
    check_triton(device, 30, 3, 5, 7, terms, basis=basis, **keywords)


@pytest.mark.parametrize("terms", TERMS, ids=str)
def test_a_window_narrower_than_the_grid(terms, device):
    check_triton(device, 30, 3, 5, 23, terms)


@pytest.mark.parametrize("wanted", [Wanted(*flags) for flags in torch.eye(3).bool().tolist()], ids=str)
@pytest.mark.parametrize("outputs", [5, 130])
def test_each_gradient_alone(wanted, outputs, device):
    check_triton(device, 9, 3, outputs, 3, TERMS[2], wanted=wanted)


@pytest.mark.parametrize("outputs", [1, 17, 33, 65])  # one for each width of tile
@pytest.mark.parametrize(("dtype", "centres"), [(torch.float32, 3), (torch.bfloat16, 3), (torch.float16, 7)])
def test_every_tile_on_ragged_shapes(outputs, dtype, centres, device):
    check_triton(device, 131, 35, outputs, centres, dtype=dtype)


@pytest.mark.parametrize("outputs", [1, 17, 33, 65])
def test_every_tile_with_derivatives(outputs, device):
    check_triton(device, 67, 17, outputs, 3, TERMS[1])


def test_few_rows_split_the_inputs(device):
    check_triton(device, 3, 150, 5, 3, TERMS[1])
    check_triton(device, 3, 300, 5, 3, dtype=torch.float16)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(("terms", "dtype"), [(PLAIN, torch.bfloat16), (SECOND_ORDER, torch.float32)], ids=str)
@pytest.mark.parametrize("outputs", [5, 130])  # fused, and wide in several chunks
def test_both_routes_in_both_weight_layouts(packs, terms, dtype, outputs, device, monkeypatch):
    monkeypatch.setattr(back_end, "PACK_FROM_ROWS", 0 if packs else 10**9)
    monkeypatch.setattr(back_end, "WIDE", back_end.WIDE._replace(chunk=1))
    check_triton(device, 35, 3, outputs, 4, terms, dtype)


def test_a_tile_that_does_not_fit_steps_down_and_is_remembered(device, monkeypatch, request):
    refused = []
    launch.variants.cache_clear()
    request.addfinalizer(launch.variants.cache_clear)
    for kernel in (kernels.forward, kernels.input_grad, kernels.weight_grad):

        def run(*args, run=kernel.run, **keywords):
            if keywords["num_stages"] > 1:
                refused.append(run)
                raise triton.OutOfResources(2, 1, "shared memory")
            return run(*args, **keywords)

        monkeypatch.setattr(kernel, "run", run)
    for _ in range(2):
        check_triton(device, 67, 17, 17, 3)
    assert len(refused) == 3


def test_tf32_is_used_only_where_allowed(device, request):
    chip = tiles.Card(132, "tf32x3", True)
    assert tiles.precision(torch.float32, chip) == "tf32x3"
    request.getfixturevalue("tf32")
    assert tiles.precision(torch.float32, chip) == "tf32"
    layer, x = PUKANLayer(17, 65, 3, init="fan_in", backend="triton", device=device), torch.rand(131, 17, device=device)
    v = torch.rand(131, 65, device=device)
    results = value_and_gradients(layer, x, v)
    layer.backend = "reference"
    for result, exact in zip(results, value_and_gradients(layer.double(), x.double(), v.double()), strict=True):
        assert (result - exact).norm() < 2**-9 * exact.norm()
