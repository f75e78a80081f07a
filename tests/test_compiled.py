"""What only compiled kernels can show: on a GPU, or under `-p tests.simulator`. The interpreter skips these."""

import pytest
import torch
import triton

from examples.franke import franke, halton
from pukan_triton import PUKAN, PUKANLayer
from pukan_triton.back_ends.protocol import PLAIN
from pukan_triton.back_ends.triton import tiles
from pukan_triton.back_ends.triton.tiles import PACK_FROM_ROWS

from .accuracy import assert_layer_right, assert_sweep_right, exact_twin, reference_twin, value_and_gradients
from .primitives import (
    FOURTH_ORDER,
    KNOTTED,
    SECOND_ORDER,
    assert_primitives_right,
    check_triton,
    knotted_problem,
    layer_with_branch,
)

pytestmark = [
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="needs a GPU or the simulator"),
    pytest.mark.usefixtures("poisoned"),
    pytest.mark.parametrize("backend", ["triton"]),
]
AROUND_PACKING = [PACK_FROM_ROWS - 1, PACK_FROM_ROWS + 1]


@pytest.mark.parametrize("rows", AROUND_PACKING)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float16, (12, 1, 20)),  # the paper's last layer
        (torch.bfloat16, (16, 16, 14)),
        (torch.bfloat16, (33, 40, 5)),
        (torch.float32, (12, 12, 7)),
        (torch.float32, (9, 40, 27)),  # spans that overlap, with denominators from the window
        (torch.float32, (8, 70, 8)),  # tiles of 128 outputs
        (torch.float16, (3, 130, 4)),  # the wide route
    ],
    ids=str,
)
def test_both_sides_of_the_packing_threshold(rows, dtype, shape, device):
    check_triton(device, rows, *shape, dtype=dtype)


@pytest.mark.parametrize("rows", [1023, 1024])
def test_both_sides_of_the_wide_threshold_in_float32(rows, device):
    check_triton(device, rows, 3, 130, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_derivatives_with_a_packed_weight(dtype, device):
    check_triton(device, PACK_FROM_ROWS, 3, 5, 4, SECOND_ORDER, dtype)


@pytest.mark.parametrize(("rows", "laplacian"), [(130, True), (PACK_FROM_ROWS, False)])
def test_whole_jets(rows, laplacian, device):
    network = PUKAN([2, 9, 2], 5, domain=(-1, 1), init="fan_in", backend="triton", device=device)
    assert_sweep_right(network, rows, laplacian=laplacian)


@pytest.mark.parametrize("basis", KNOTTED[2:], ids=lambda basis: basis.name)
def test_knotted_bases(basis, device):
    terms, dtype = [(PLAIN, torch.bfloat16), (SECOND_ORDER, torch.float32)][KNOTTED.index(basis) % 2]
    assert_primitives_right("triton", *knotted_problem(basis, 70, 19, 5, 7, terms, dtype, device))


@pytest.mark.parametrize(
    ("rows", "dtype", "centres"), [(70, torch.float32, 26), (PACK_FROM_ROWS, torch.bfloat16, 8)], ids=str
)
def test_the_base_branch(rows, dtype, centres, device):
    assert_layer_right(*layer_with_branch(rows, 11, 20, centres, dtype, device))


@pytest.mark.parametrize("scale", [0.99, 1.0])
def test_the_gaussian_on_both_sides_of_its_recurrence(scale, device):
    check_triton(device, 70, 8, 5, 20, scale=scale)


def test_many_batch_sizes_and_alignments_compile_few_kernels(device, monkeypatch):
    """The counts of a split sum's parts are 2, 16 and 17 among others. A kernel compiled for one must serve all."""
    compiled, layer = [], PUKANLayer(4, 3, 3, domain=(0, 1), init="fan_in", backend="triton", device=device)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **facts: compiled.append(src.name))
    monkeypatch.setattr(tiles, "PACK_FROM_ROWS", 2**62)
    for rows, offset in ((2000, 0), (1, 0), (16, 0), (130, 0), (2100, 0), (130, 1), (130, 0)):
        assert_layer_right(layer, torch.rand(4 * rows + offset, device=device)[offset:].view(rows, 4))
    assert 4 <= len(compiled) <= 5  # two for each alignment, and the one that adds up unless an earlier test needed it


def test_fifth_derivatives(device):
    check_triton(device, 70, 3, 5, 7, FOURTH_ORDER)


@pytest.mark.parametrize("rows", AROUND_PACKING)
def test_tf32_operands_are_rounded_and_not_truncated(rows, device, tf32):
    """Rounding gives 3e-4 here. Truncation gives 7e-4, since its errors all have one sign."""
    layer = PUKANLayer(16, 40, 4, domain=(0, 1), init="fan_in", backend="triton", device=device)
    x, v = torch.rand(rows, 16, device=device), torch.randn(rows, 40, device=device)
    exact = value_and_gradients(exact_twin(layer), x.double(), v.double())
    for result, expected in zip(value_and_gradients(layer, x, v), exact, strict=True):
        assert 1e-5 < (result - expected).norm() / expected.norm() < 3.5e-4


@pytest.mark.parametrize(("lowered", "tolerance"), [(None, 1e-4), (torch.bfloat16, 1e-2)], ids=str)
def test_the_papers_network_trains_as_on_the_reference(lowered, tolerance, device):
    def losses(model):
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for _ in range(20):
            optimiser.zero_grad()
            with torch.autocast(device.type, lowered, enabled=lowered is not None):
                loss = (model(x) - franke(x)).square().mean()
            loss.backward()
            optimiser.step()
            yield loss.item()

    x, network = halton(128).to(device), PUKAN([2, 12, 12, 1], backend="triton", device=device)
    expected = list(losses(reference_twin(network)))
    assert list(losses(network)) == pytest.approx(expected, rel=tolerance) and expected[-1] < expected[0] / 2
