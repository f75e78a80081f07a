"""The convolutions, against a convolution over stored features in float64."""

import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pukan_triton import PUKANConv1d, PUKANConv2d, PUKANConv3d, diagnose, plot_edges
from pukan_triton.fitting.least_squares import relative_error
from pukan_triton.ops import convolution

from .accuracy import assert_as_accurate, value_and_gradients

KINDS = {1: (PUKANConv1d, nn.Conv1d), 2: (PUKANConv2d, nn.Conv2d), 3: (PUKANConv3d, nn.Conv3d)}
CASES = [
    (1, {"kernel_size": 4, "stride": 2, "padding": 3}),
    (1, {"kernel_size": 2, "padding": "same", "padding_mode": "circular"}),
    (2, {"kernel_size": 3, "padding": 1}),
    (2, {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2), "groups": 2}),
    (2, {"kernel_size": 1, "stride": (2, 1), "padding": (1, 0), "padding_mode": "reflect"}),
    (3, {"kernel_size": (1, 2, 3), "padding": "valid", "groups": 2}),
]


class Plain(nn.Module):
    """The formula in torch's own convolutions, for domain (-1, 1) and scale 1.5."""

    def __init__(self, layer, settings):
        super().__init__()
        kind, self.count = KINDS[layer.rank][1], layer.num_centers
        self.curves, self.base = kind(4 * self.count, 6, bias=False, **settings), kind(4, 6, **settings)
        self.curves.weight.data, self.base.weight.data = (
            layer.weight.data.flatten(1, 2).cpu(),
            layer.base_weight.data.cpu(),
        )
        self.base.bias.data = layer.bias.data.cpu()

    def forward(self, x):
        steps = (x.unsqueeze(-1) + 1) / 2 * (self.count - 1) - torch.arange(self.count)
        return self.curves(torch.softmax(-((steps / 1.5) ** 2), -1).movedim(-1, 2).flatten(1, 2)) + self.base(F.silu(x))


def built(rank, settings, **keywords):
    keywords = {"domain": (-1, 1), "init": "fan_in", "base_activation": nn.SiLU(), "bias": True, **keywords}
    layer = KINDS[rank][0](4, 6, **settings, num_centers=5, **keywords)
    nn.init.normal_(layer.bias)
    return layer, Plain(layer, settings), torch.randn(3, 4, *[5, 6, 4][:rank])


@pytest.mark.parametrize(("rank", "settings"), CASES, ids=str)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_gradients(rank, settings, backend, device, poisoned, monkeypatch):
    monkeypatch.setattr(convolution, "_CHUNK_ON_CPU", 2 * 4 * 5 * 30)  # two images in 2-D, so the last chunk is short
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layer, plain, x = built(rank, settings, backend=backend, device=device)
    v = torch.randn_like(plain(x))
    results, rounded = value_and_gradients(layer, x.to(device), v.to(device)), value_and_gradients(plain, x, v)
    exact = value_and_gradients(copy.deepcopy(plain).double(), x.double(), v.double())
    for result, *others in zip(results, rounded, exact, strict=True):
        assert_as_accurate(result.reshape(others[0].shape), *others)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_backward_pass_as_a_plain_layer(seed, monkeypatch):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)
    taps, dilation, padding = ([draw.randint(*span) for _ in range(rank)] for span in ((1, 3), (1, 2), (0, 5)))
    settings = {"kernel_size": taps, "dilation": dilation, "padding": draw.choice([padding, padding, "same"])}
    layer, plain, _ = (item.double() for item in built(rank, settings))
    x = torch.randn(3, 4, *[5, 7, 6][:rank], dtype=torch.float64)
    v = torch.randn_like(plain(x))
    monkeypatch.setattr(convolution, "_suits_a_layer", lambda *arguments: True)
    monkeypatch.setattr(convolution, "_CHUNK_ON_CPU", 2 * x[0, 0].numel() * 6 * math.prod(taps))
    for result, expected in zip(*[value_and_gradients(model, x, v) for model in (layer, plain)], strict=True):
        torch.testing.assert_close(result.reshape(expected.shape), expected)
    torch.testing.assert_close(torch.autograd.grad(layer(x), layer.weight, v)[0], value_and_gradients(layer, x, v)[2])


def test_second_derivatives_and_torch_func():
    layer, plain, x = (item.double() for item in built(*CASES[2]))

    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return [gradient.flatten() for gradient in torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])]

    torch.testing.assert_close(penalty_gradients(layer), penalty_gradients(plain))
    torch.testing.assert_close(*[torch.func.jvp(model, (x,), (x.cos(),)) for model in (layer, plain)])
    torch.testing.assert_close(torch.vmap(layer)(x), plain(x))


def test_shapes_and_memory_formats_follow_torchs():
    layer, plain, x = built(*CASES[2])
    for given in (x, x.contiguous(memory_format=torch.channels_last), x[:0], x[0], x.transpose(2, 3)):
        result, expected = layer(given), plain.base(given)
        assert result.shape == expected.shape and (result.stride() == expected.stride() or not given.numel())
    torch.testing.assert_close(y := layer.to(memory_format=torch.channels_last)(x), plain(x))
    assert y.is_contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16 and relative_error(layer(x).float(), plain(x).float()) < 2e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rank", KINDS)
@pytest.mark.parametrize(("inputs", "images", "taps"), [(3, 1, 3), (1, 2, 3), (3, 2, 1), (1, 1, 1), (3, 0, 3)])
def test_gradients_with_one_output_channel_and_other_sizes_of_one(inputs, images, taps, rank, dtype):
    layer = KINDS[rank][0](inputs, 1, taps, num_centers=5, domain=(0, 1), init="fan_in", dtype=dtype)
    x, convolve = torch.rand(images, inputs, *[4] * rank, dtype=dtype), (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    y = layer(x.requires_grad_())
    expected = convolve(layer.features(x).flatten(-2).movedim(-1, 1), layer.weight.flatten(1, 2))
    torch.testing.assert_close(*[torch.autograd.grad(out.sin().sum(), [x, layer.weight]) for out in (y, expected)])


def test_a_channels_last_weight_with_one_output_channel_through_stored_features():
    layer, x = PUKANConv2d(3, 1, 3, domain=(0, 1), dtype=torch.float64), torch.rand(1, 3, 5, 5, dtype=torch.float64)
    expected = torch.autograd.grad(layer(x).sum(), layer.weight)
    layer.to(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), layer.weight, create_graph=True), expected)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(layer)(x).sum(), layer.weight), expected)


def test_onnx_runs_at_another_batch_size(tmp_path):
    import onnxruntime  # not at the top: the GPU check runs this file without it

    layer, plain, x = built(*CASES[2])
    torch.onnx.export(layer.eval(), (x[:2],), tmp_path / "kan.onnx", dynamic_shapes=({0: "n"},), input_names=["x"])
    (y,) = onnxruntime.InferenceSession(tmp_path / "kan.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), plain(x))


def test_no_features_are_saved():
    layer, x, saved = PUKANConv2d(4, 4, 3, num_centers=20, domain=(0, 1)), torch.rand(8, 4, 9, 9), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        layer(x.requires_grad_())
    assert saved == [x.numel(), layer.weight.numel()]


@pytest.mark.parametrize("backend", ["native"])
def test_it_compiles_whole_and_exports(kernel_calls):
    layer, plain, x = built(*CASES[2])
    torch.compiler.reset()
    compiled, v = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn_like(plain(x))
    results = value_and_gradients(compiled, x, v)
    assert kernel_calls["contract"]
    torch.testing.assert_close(results, value_and_gradients(layer, x, v))
    program = torch.export.export(layer, (x,))
    assert "pukan_triton" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), plain(x))


def test_the_layers_tools():
    layer, x = (
        PUKANConv2d(4, 6, (2, 3), groups=2, num_centers=8, base_activation=nn.SiLU()),
        50 + 9 * torch.rand(5, 4, 2, 3),
    )
    layer(x)
    lo, hi = layer.grid.bounds()
    assert (lo <= x.amin((0, 2, 3))).all() and (x.amax((0, 2, 3)) <= hi).all() and (hi - lo < 30).all()
    by_edge = torch.stack([layer.edges(x[0, :, i, j].unsqueeze(0))[0, :, :, i, j] for i in range(2) for j in range(3)])
    torch.testing.assert_close(by_edge.sum((0, 2)), layer(x)[0].flatten())
    finer = layer.refine(15, x)
    assert finer.weight.shape == (6, 2, 15, 2, 3) and relative_error(finer(x), layer(x)) < 1e-3
    assert layer.features(x).shape == (5, 2, 3, 4, 8) and layer.regularization_loss() > 0
    assert diagnose(layer, x + 30)[0].outside > 0.9 and plot_edges(layer).axes
    loaded = PUKANConv2d(4, 6, (2, 3), groups=2, num_centers=8, base_activation=nn.SiLU())
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x), layer(x)) and torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert PUKANConv1d(1, 1, 1).fit_domain(torch.tensor([[[2.0, 5.0]]])).domain == (2, 5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: PUKANConv2d(3, 4, 3, groups=2), "groups"),
        (lambda: PUKANConv2d(3, 4, (3, 3, 3)), "kernel_size"),
        (lambda: PUKANConv2d(3, 4, 3, padding="full"), "padding"),
        (lambda: PUKANConv2d(3, 4, 3, 2, "same"), "stride"),
        (lambda: PUKANConv2d(3, 4, 3, padding_mode="edge"), "padding_mode"),
        (lambda: PUKANConv2d(3, 4, 3)(torch.rand(2, 4, 5, 5)), r"\(2, 4, 5, 5\)"),
        (lambda: PUKANConv2d(3, 4, 3)(torch.rand(2, 3, 2, 5)), "smaller than the kernel"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
