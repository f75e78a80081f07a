"""`convert`, on our stand-ins and on the real pykan."""

import collections
import copy
import pickle
import random
from functools import partial

import kan
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from bench.stand_ins import EfficientKANStandIn, FastKANStandIn, PaperStandIn, PolynomialStandIn, stack
from pukan_triton import PUKAN, PUKANLayer, accelerate, convert
from pukan_triton.fitting.least_squares import relative_error


def uneven(inputs, outputs):
    layer = EfficientKANStandIn(inputs, outputs)
    layer.update_grid(torch.randn(2, inputs))
    return layer


LAYERS = {
    "PU-GKAN": PaperStandIn,
    "Matérn": partial(PaperStandIn, nu=5, normalise=False),
    "FastKAN": FastKANStandIn,
    "efficient-kan": EfficientKANStandIn,
    "uneven knots": uneven,
    "quadratic": partial(EfficientKANStandIn, degree=2),
    "quintic": partial(EfficientKANStandIn, degree=5),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_learned_function_is_kept(layer):
    model, (examples, new) = stack(layer, [5, 4, 3]), torch.rand(2, 2000, 5)
    before = copy.deepcopy(model.state_dict())
    converted, report = convert(model, examples)
    assert all(isinstance(module, PUKANLayer) and module.normalize for module in converted)
    assert report.error <= 1e-3 and relative_error(converted(new), model(new)) < 1.5e-3
    assert report.swapped == ["0", "1"] and 0 <= report.gradient_error < 0.1 and "Parameters" in str(report)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    beyond = 3 * torch.randn(500, 5)
    assert converted[0](beyond).abs().max() < 3 * model[0](beyond).abs().max()


def test_the_search_finds_few_centres_and_reports_a_miss():
    model, x = EfficientKANStandIn(4, 3), 2 * torch.rand(1000, 4) - 1
    converted, report = convert(model, x, tolerance=1e-4)
    assert report.error <= 1e-4 and convert(model, x, tolerance=1e-2)[0].num_centers < converted.num_centers
    with pytest.raises(ValueError, match=rf"error of .* at best, with {converted.num_centers - 1} centres"):
        convert(model, x, tolerance=1e-4, num_centers=converted.num_centers - 1)
    assert convert(FastKANStandIn(8, 8), torch.randn(1000, 8))[0].num_centers <= 12


def test_weights_are_never_dropped_by_default():
    model = FastKANStandIn(3, 2)
    for arguments, keywords in (((), {}), ((torch.rand(9, 3),), {"fresh": True})):
        with pytest.raises(ValueError, match="either example_inputs"):
            convert(model, *arguments, **keywords)
    for examples, words in ((torch.rand(1, 3), "two rows"), (torch.full((9, 3), torch.nan), "NaN")):
        with pytest.raises(ValueError, match=words):
            convert(model, examples)
    with pytest.raises(ValueError, match="no layer"):
        convert(nn.Linear(3, 2), fresh=True)


@pytest.mark.parametrize("layer", [FastKANStandIn, EfficientKANStandIn])
def test_a_fresh_four_layer_classifier_trains(layer):
    pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    x, (train, test) = pixels.float() / 8 - 1, torch.randperm(len(labels)).split(1400)
    model, _ = convert(stack(layer, [64, 64, 32, 32, 10]), fresh=True)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(40):
        for batch in train[torch.randperm(len(train))].split(128):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(x[batch]), labels[batch])
            (loss + 1e-6 * sum(module.regularization_loss(1.0, 1.0) for module in model)).backward()
            optimiser.step()
    assert (model(x[test]).argmax(1) == labels[test]).float().mean() >= 0.97


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.again = FastKANStandIn(3, 3)
        self.norm, self.last, self.unused = nn.BatchNorm1d(3), EfficientKANStandIn(3, 2), PaperStandIn(2, 2)

    def forward(self, x, shift):
        return {"y": self.last(self.norm(self.again(self.first(x), use_layernorm=False)) + shift)}


def test_dtype_modes_frozen_parameters_and_sharing_are_kept():
    model, (x, shift) = Twice().double(), torch.randn(2, 600, 3, dtype=torch.float64)
    model.last.eval()
    model.first.spline_linear.requires_grad_(False)
    accelerate(model)
    for examples in ((x, shift), list(zip(x.split(100), shift.split(100), strict=True))):
        converted, report = convert(model, examples)
        assert converted.first is converted.again and converted.first.weight.dtype == torch.float64
        assert (converted.training, converted.first.training, converted.last.training) == (True, True, False)
        assert not converted.first.weight.requires_grad and converted.first.base_weight.requires_grad
        assert converted.norm.num_batches_tracked == 0 and "not reached" in str(report)
    assert relative_error(converted.eval()(x, shift)["y"], model.eval()(x, shift)["y"]) < 1.5e-3


@pytest.mark.parametrize("layer", [PaperStandIn, FastKANStandIn, EfficientKANStandIn])
def test_checkpoints_load_whole_or_not_at_all(layer):
    def build():
        return nn.Sequential(nn.Linear(3, 3), layer(3, 2))

    original, x = build(), torch.rand(500, 3)
    saved, anew = convert(original, x)[0], convert(build(), fresh=True, num_centers=3)[0]
    anew, before = pickle.loads(pickle.dumps(anew)), anew(x)
    with pytest.raises(RuntimeError, match="original KAN layers"):
        anew.load_state_dict(original.state_dict(), strict=False)
    assert torch.equal(anew(x), before)
    anew.load_state_dict(saved.state_dict())
    assert torch.equal(anew(x), saved(x))


def test_every_output_and_every_layer_meets_the_tolerance():
    model, x = nn.Module(), torch.rand(500, 3)
    model.used, model.spare = FastKANStandIn(3, 2), EfficientKANStandIn(3, 2)
    model.__class__ = type("Two", (nn.Module,), {"forward": lambda self, x: (self.used(x), 1000 * x)})
    with torch.inference_mode():
        converted, _ = convert(model, x)
    assert relative_error(converted(x)[0], model(x)[0]) < 1.5e-3 > relative_error(converted.spare(x), model.spare(x))
    converted(x)[0].sum().backward()
    model.forward = lambda x: model.used(x)  # a copy would go on calling the original
    with pytest.raises(ValueError, match="closure"):
        convert(model, x)


def test_an_offset_or_a_larger_output_hides_no_error():
    model, x = nn.Sequential(EfficientKANStandIn(3, 2), nn.Linear(2, 2)), torch.rand(1000, 3)
    spread = model[0](x).std(0).detach()
    model[1].load_state_dict({"weight": (torch.tensor([100, 1]) / spread).diag(), "bias": torch.tensor([101325.0, 0])})
    converted, _ = convert(model, x)
    assert ((converted(x) - model(x)).square().mean(0).sqrt() < 2e-3 * model(x).std(0)).all()


@pytest.mark.parametrize("keywords", [{"fresh": True}, {"example_inputs": torch.rand(100, 3)}])
def test_layers_that_are_called_through_a_closure_are_refused(keywords):
    block = nn.Sequential(FastKANStandIn(3, 3))
    block.run = lambda x: block[0](x)
    with pytest.raises(ValueError, match=r"0\.run is a closure"):
        convert(nn.Sequential(block), **keywords)


def test_training_goes_on_after_loading_other_centres():
    model, x = convert(FastKANStandIn(3, 2), fresh=True)[0], torch.rand(9, 3)
    weight, loss = model.weight, model(x).sum()
    loss.backward()
    model.load_state_dict(convert(FastKANStandIn(3, 2), fresh=True, num_centers=12)[0].state_dict())
    model(x).sum().backward()
    assert weight.grad.shape == (2, 3, 12)


def pykan(width, **keywords):
    return kan.KAN(width, grid=5, auto_save=False, **keywords)


def test_a_fitted_pykan_model_becomes_a_plain_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # pykan's fit differs from run to run with torch's default driver, and can end in NaN.
    monkeypatch.setattr(torch.linalg, "lstsq", partial(torch.linalg.lstsq, driver="gelsd"))
    model = pykan([2, 4, 1], affine_trainable=True)
    data = kan.create_dataset(lambda x: torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2), n_var=2)
    model.fit(data, steps=6)
    model.act_fun[0].mask.data[0, 0] = 0
    converted, report = convert(model, data["train_input"])
    assert type(converted) is PUKAN and {"fit", "plot", "auto_symbolic"} <= set(report.left_behind)
    assert relative_error(converted(data["test_input"]), model(data["test_input"])) < 1.5e-3
    anew, _ = convert(pykan([2, 4, 1]), fresh=True)
    anew.load_state_dict(converted.state_dict())
    with pytest.raises(RuntimeError, match="original KAN layers"):
        anew.load_state_dict(model.state_dict(), strict=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [[0, 1], [3, 1]])
def test_pykan_inputs_that_were_pruned(kept):
    whole, x = pykan([4, 1]), torch.rand(500, 4)
    whole(x)
    model = whole.prune_input(active_inputs=kept, log_history=False)
    anew = convert(model, fresh=True)[0]
    anew.load_state_dict(convert(model, x)[0].state_dict())
    assert isinstance(anew, PUKAN) and relative_error(anew(x), model(x)) < 1.5e-3


def test_a_single_pykan_layer():
    x = torch.rand(500, 4)
    layer = kan.KANLayer(4, 3)
    assert relative_error(convert(layer, x)[0](x)[0], layer(x)[0]) < 1.5e-3


@pytest.mark.parametrize("returns_edges", [True, False])
def test_a_trimmed_copy_of_pykan(returns_edges):
    class Layer(kan.KANLayer):
        def forward(self, x):
            return super().forward(x) if returns_edges else super().forward(x)[0]

    class Trimmed(nn.Module):
        def __init__(self):
            super().__init__()
            self.act_fun, self.symbolic_fun, self.node_scale = nn.ModuleList([Layer(3, 2)]), nn.ModuleList(), 2.0

        def forward(self, x):
            result = self.act_fun[0].forward(x)  # which no hook sees
            return self.node_scale * (result[2].sum(2) + result[1].mean(2) if returns_edges else result)

    model, x = Trimmed(), torch.rand(500, 3)
    converted, report = convert(model, x)
    assert report.swapped == ["act_fun.0"] and "not reached" not in str(report)
    assert relative_error(converted(x), model(x)) < 1.5e-3


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (lambda self, y: y * (random.random() < 2), "random"),
        (lambda self, y: nn.functional.dropout(y, 1e-9, self.training), "random"),
        (lambda self, y: self.log["calls"].append(1) or y, "keeps state"),
        (lambda self, y: setattr(self, "last", y) or y, "keeps state"),
    ],
)
def test_a_layer_that_does_more_than_compute_is_not_converted(extra, words):
    forward = {"forward": lambda self, x: extra(self, FastKANStandIn.forward(self, x))}
    model = nn.Sequential(type("Edited", (FastKANStandIn,), forward)(3, 3), FastKANStandIn(3, 2))
    model[0].log = collections.defaultdict(list)
    report = convert(model, fresh=True)[1]
    assert report.skipped == ["0"] and words in str(report)


class Renamed(nn.Module):
    """No library's attribute names, a trained activation, and bumps that are trained and uneven."""

    def __init__(self, finish=lambda layer, y: y):
        super().__init__()
        self.at, self.mix = nn.Parameter(torch.linspace(-2, 2, 7) ** 3 / 4), nn.Parameter(torch.randn(3, 7, 2))
        self.first, self.gate, self.skip, self.finish = nn.LayerNorm(3), nn.PReLU(), nn.Linear(3, 2), finish

    def forward(self, x):
        bumps = 1 - torch.tanh(self.first(x).unsqueeze(-1) - self.at) ** 2
        return self.finish(self, torch.einsum("...ig,igo->...o", bumps, self.mix) + self.skip(self.gate(x)))


def test_a_layer_is_converted_by_what_it_computes():
    model, x = Renamed(), torch.randn(600, 3)
    converted, report = convert(model, x)
    assert isinstance(converted.base_activation, nn.PReLU) and converted.base_activation.weight.requires_grad
    assert report.swapped == [""] and relative_error(converted(x.view(6, 100, 3)), model(x).view(6, 100, 2)) < 1.5e-3


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Renamed(lambda layer, y: y.clamp(-1e4, 1e4)), "not a sum"),
        (lambda: Renamed(lambda layer, y: y + layer.skip.bias * layer.training), "eval mode"),
        (lambda: PolynomialStandIn(3, 2), "no range"),
    ],
)
def test_any_other_function_is_skipped_with_the_reason(build, words):
    report = convert(nn.Sequential(build(), FastKANStandIn(2, 2)), fresh=True)[1]
    assert report.skipped == ["0"] and words in str(report)


def test_product_nodes_and_symbolic_edges_raise():
    with pytest.raises(ValueError, match="product nodes"):
        convert(pykan([2, [2, 1], 1]), fresh=True)
    model = pykan([2, 2, 1])
    model.fix_symbolic(0, 1, 0, "sin", fit_params_bool=False, log_history=False)
    with pytest.raises(ValueError, match=r"symbolic edges, such as \(0, 1, 0\)"):
        convert(model, torch.rand(50, 2))
