import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from pukan_triton import PUKAN, PUKANLayer

KEYWORDS = {"base_activation": nn.SiLU(), "bias": True}


def network(**keywords):
    return PUKAN([2, 3, 1], 6, **KEYWORDS, **keywords)


def by_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("round_trip", [by_torch_save, lambda s: safetensors.torch.load(safetensors.torch.save(s))])
def test_a_state_dict_carries_the_whole_function(round_trip):
    saved = network(basis="matern32", scale=1.3, domain=[(-1, 2), (0.1, 0.7)], guard=1e-3, init="fan_in")
    loaded, x = network(normalize=False, device="meta").to_empty(device="cpu"), torch.rand(9, 2)
    loaded.load_state_dict(round_trip(saved.state_dict()))
    assert torch.equal(loaded(x), saved(x))


def test_copies_compute_the_same():
    saved, x = network(domain=(-1, 2), scale=1.3), torch.rand(9, 2)
    y = saved(x)  # fills caches that hold addresses, which no copy may take along
    for twin in (copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert not twin.layers[0].grid.cache and torch.equal(twin(x), y)


def test_format_1_loads():
    """The file is never regenerated: it stands for users' checkpoints."""
    saved = torch.load(Path(__file__).parent / "data" / "checkpoint_v1.pt", weights_only=True)
    loaded = network()
    loaded.load_state_dict(saved["state"])
    torch.testing.assert_close(loaded(saved["x"]), saved["y"])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: state.pop("_extra_state"), "missing"),
        (lambda state: state.update(_extra_state=state["_extra_state"].float()), "uint8"),
        (lambda state: state.update(_extra_state=state["_extra_state"][:10]), "damaged"),
        (lambda state: state["_extra_state"][4:5].fill_(9), "format 9"),
        (lambda state: state.update(PUKANLayer(2, 3, 7, scale=2).state_dict()), "7 centres"),
        (lambda state: state.update(PUKANLayer(4, 3, 6, scale=2).state_dict()), "4 inputs"),
        (lambda state: state.update(PUKANLayer(2, 5, 6, scale=2).state_dict()), r"\(5, 2, 6\)"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, words):
    layer, x, state = PUKANLayer(2, 3, 6), torch.rand(9, 2), PUKANLayer(2, 3, 6, scale=2).state_dict()
    before = layer(x)
    spoil(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)
