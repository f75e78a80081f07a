"""The tools and containers that people point at any layer."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.utils.flop_counter import FlopCounterMode

from pukan_triton import PUKAN, PUKANConv1d, PUKANLayer


@pytest.mark.parametrize(
    ("layer", "shape"), [(PUKANLayer(16, 32, 8), (100, 16)), (PUKANConv1d(4, 32, 4, num_centers=8), (2, 4, 53))]
)
def test_the_flop_counter_sees_the_products(layer, shape):
    with FlopCounterMode(display=False) as counter:
        y = layer(torch.rand(shape, requires_grad=True))
        assert counter.get_total_flops() == 2 * 409_600
        y.sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 409_600


@pytest.mark.parametrize(
    "build",
    [
        lambda: PUKANLayer(3, 2, bias=True),
        lambda: PUKAN([3, 4, 2]),
        lambda: nn.Sequential(PUKANConv1d(5, 5, 1), PUKANLayer(3, 4), nn.Tanh(), PUKAN([4, 2])),
    ],
)
def test_fx_traces_a_model_that_goes_on_choosing_its_domain(build):
    model, x = build(), 10 + torch.randn(9, 5, 3)
    traced = fx.symbolic_trace(twin := copy.deepcopy(model))
    assert torch.equal(traced(x), model(x)) and len(list(traced.parameters())) == len(list(model.parameters()))
    assert torch.equal(pickle.loads(pickle.dumps(twin))(x), model(x))


@pytest.mark.parametrize("keywords", [{}, {"bias": True}, {"base_activation": nn.SiLU()}], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_as_the_feedforward_of_torchs_transformer(keywords):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    for block in encoder.layers:
        block.linear1, block.linear2 = PUKANLayer(8, 16, 6, **keywords), PUKANLayer(16, 8, 6, **keywords)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [3], [2]])
    encoder(x)
    for mask in (None, padding):
        expected = encoder.train()(x, src_key_padding_mask=mask)
        with torch.no_grad():
            torch.testing.assert_close(encoder.eval()(x, src_key_padding_mask=mask)[~padding], expected[~padding])


def test_a_whole_network_as_the_feedforward():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(3, 5, 8)
    block.linear1 = PUKAN([8, 4, 16])
    expected = block(x)
    with torch.no_grad():
        torch.testing.assert_close(block.eval()(x), expected)


def test_a_loader_that_builds_on_meta_and_sets_tensors_itself():
    """Hugging Face's `from_pretrained` does so, and leaves what the checkpoint lacks as uninitialised memory."""

    def loaded(checkpoint):
        layer = PUKANLayer(3, 2, device="meta")
        for name, blank in [*layer.named_parameters(), *layer.named_buffers()]:
            value = checkpoint.get(name, torch.full(blank.shape, 3.0))
            setattr(layer, name, nn.Parameter(value) if isinstance(blank, nn.Parameter) else value.clone())
        return layer

    x, head = torch.randn(50, 3), loaded({})
    with pytest.raises(ValueError, match="call reset_parameters"):
        head(x)
    head.reset_parameters()
    y, again = head(x), loaded({**head.state_dict(), "grid_evidence": head.grid_evidence})
    again(100 * x)
    assert y.isfinite().all() and torch.equal(again(x), y)
