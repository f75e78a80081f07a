import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

from pukan_triton import PUKAN, PUKANLayer
from pukan_triton.grid import table

DATA = Path(__file__).parent / "data"  # never regenerated: these files stand for users' own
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
    y = saved(x)
    for twin in (copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert torch.equal(twin(x), y)


def test_format_1_loads():
    saved = torch.load(DATA / "checkpoint_v1.pt", weights_only=True)
    loaded = network()
    loaded.load_state_dict(saved["state"])
    torch.testing.assert_close(loaded(saved["x"]), saved["y"])


def test_format_1_loads_with_a_parametrized_weight():
    saved, layer = torch.load(DATA / "weight_norm_v1.pt"), parametrizations.weight_norm(PUKANLayer(3, 2, 6))
    layer.load_state_dict(saved["state"])
    torch.testing.assert_close(layer(saved["x"]), saved["y"])


@pytest.mark.parametrize(
    "name",
    ["unchecked", "trained", "fitted", "float64", "bfloat16", "pruned", "converted", "converted pykan", "accelerated"],
)
@pytest.mark.parametrize("backend", ["native"])
@pytest.mark.parametrize("version", [1, 2])
def test_earlier_pickles_and_their_state_dicts_load_whole(name, version, kernel_calls):
    saved = torch.load(DATA / f"models_v{version}.pt", weights_only=False)
    model, state, y = (saved["cases"][name][key] for key in ("model", "state", "y"))
    x, state, new_state = saved["x"].to(y.dtype), copy.deepcopy(state), copy.deepcopy(model.state_dict())
    for source in (None, state, new_state):
        if source is not None:
            for tensor in model.state_dict().values():
                tensor.zero_()
            model.load_state_dict(source)
        with torch.no_grad():
            torch.testing.assert_close(model(x), y)
    pickle.loads(pickle.dumps(model))(x).sum().backward()
    assert kernel_calls["gradients"]


def with_entry(index, value):
    return lambda state: state["grid_table"][index].fill_(value)


def format_1(change):
    def spoil(state):
        old = torch.load(DATA / "checkpoint_v1.pt")["state"]["layers.0._extra_state"]
        state["_extra_state"], _ = change(old), state.pop("grid_table")

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: state.pop("grid_table"), "missing"),
        (lambda state: state.pop("weight"), "no weight"),
        (lambda state: state.update(weight_orig=state.pop("weight")), "weight_orig"),
        (lambda state: state.update(grid_table=state["grid_table"].long()), "cast to torch.int64"),
        (lambda state: state.update(grid_table=state["grid_table"][:10]), "not that of a layer"),
        (lambda state: state["grid_table"].mul_(2), "damaged"),
        (with_entry(table.FORMAT, 9), "format 9"),
        (with_entry(table.BOUNDS, 5), "lo < hi"),
        (with_entry(table.SCALE, torch.nan), "damaged"),
        (format_1(lambda old: old.float()), "uint8"),
        (format_1(lambda old: old[:10]), "damaged"),
        (lambda state: state.update(PUKANLayer(2, 3, 7, scale=2).state_dict()), r"\(3, 2, 7\)"),
        (lambda state: state.update(PUKANLayer(4, 3, 6, scale=2).state_dict()), r"\(3, 4, 6\)"),
        (lambda state: state.update(PUKANLayer(2, 5, 6, scale=2).state_dict()), r"\(5, 2, 6\)"),
        (lambda s: s.update(PUKANLayer(2, 3, 6, domain=(0, 1e60), dtype=torch.float64).state_dict()), "float32"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, words):
    layer, x, state = PUKANLayer(2, 3, 6), torch.rand(9, 2), PUKANLayer(2, 3, 6, domain=(0, 2)).state_dict()
    before = layer(x)
    spoil(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("kept", ["grid_table", "parametrizations", "original1"])
def test_part_of_a_parametrized_layer_changes_nothing(kept):
    layer, other = (parametrizations.weight_norm(PUKANLayer(2, 3, 6, scale=scale)) for scale in (1, 2))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="grid_table"):
        layer.load_state_dict({key: value for key, value in other.state_dict().items() if kept in key}, strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
