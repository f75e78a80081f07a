"""What is raced: single layers, the paper's network and accelerated models."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pukan_triton import PUKAN, PUKANLayer, accelerate

from .baselines import LAYOUTS, PlainLayer, plain_network
from .measure import Contestant, Race, Role

INFERENCE, TRAINING = "forward", "forward + backward"


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    centres: int

    def __str__(self) -> str:
        return f"{self.rows}, {self.inputs}→{self.outputs}, G {self.centres}"


SHAPES = {
    "tiny": Shape(32, 16, 16, 8),
    "paper": Shape(1000, 12, 12, 20),
    "pde": Shape(8192, 32, 32, 20),
    "fine": Shape(16384, 16, 16, 64),
    "tall": Shape(16384, 64, 64, 20),
    "digits": Shape(256, 784, 64, 8),
    "graph": Shape(65536, 32, 32, 8),
    "unet": Shape(8192, 128, 128, 8),
    "language": Shape(2048, 768, 192, 8),
}
OTHER_SHAPES = {  # odd sizes and extremes
    "one row": Shape(1, 1024, 1024, 8),
    "one input": Shape(20000, 1, 64, 20),
    "one output": Shape(20000, 64, 1, 20),
    "odd": Shape(777, 37, 53, 11),
    "narrow": Shape(5000, 7, 5, 16),
    "medium": Shape(3000, 40, 40, 16),
    "dozens": Shape(12000, 24, 24, 32),
    "coarse": Shape(30000, 48, 20, 5),
    "few rows": Shape(300, 100, 30, 24),
    "head": Shape(512, 16, 2048, 5),
    "square": Shape(1024, 512, 512, 8),
    "rich": Shape(4096, 96, 160, 24),
}
GPU_SHAPES = {
    **SHAPES,
    **{f"{name}×32": shape._replace(rows=32 * shape.rows) for name, shape in SHAPES.items()},
    "wide": Shape(16384, 1024, 1024, 8),
}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype = torch.float32
    basis: str = "gaussian"
    scale: float | None = None
    base_branch: bool = False
    backend: str = "auto"
    compile: bool = True
    autocast: bool = False  # to bfloat16, in the single layers
    tasks: tuple[str, ...] = (INFERENCE, TRAINING)

    @property
    def tolerance(self) -> float:
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return 3e-2 if self.dtype.itemsize == 2 or self.autocast else 5e-3 if tf32 else 1e-4

    @property
    def factory(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype}


def layer_races(name: str, shape: Shape, settings: Settings) -> Iterator[Race]:
    rows, inputs, outputs, centres = shape
    layer = PUKANLayer(
        *shape[1:],
        basis=settings.basis,
        scale=settings.scale,
        domain=(0, 1),
        base_activation=nn.SiLU() if settings.base_branch else None,
        init="fan_in",
        backend=settings.backend,
        **settings.factory,
    )
    # A tenth of x is outside (0, 1). None is on a centre, where some bases' derivatives jump.
    cells = ((torch.rand(rows, inputs, device=settings.device) - 0.05) / 0.9 * (centres - 1) * 8).floor()
    x = ((cells + 0.05 + 0.9 * torch.rand_like(cells)) / (8 * (centres - 1))).to(settings.dtype).requires_grad_()
    v = torch.randn(rows, outputs, **settings.factory)

    models: list[tuple[str, Role, Any]] = [(layer.backend_for(x), "ours", layer)]
    for layout, axis in LAYOUTS.items():
        models += _eager_and_compiled(layout, PlainLayer(layer, axis), settings)
    models.append(("nn.Linear", "context", nn.Linear(inputs, outputs, **settings.factory)))
    if importlib.util.find_spec("inkan") and settings.compile:
        inkan = importlib.import_module("inkan").KANLayer(inputs, outputs, grid_size=max(centres - 3, 1))
        models.append(("inkan", "context", inkan.to(**settings.factory)))

    if settings.autocast:
        v = v.bfloat16()
    lowered = torch.autocast(settings.device.type, torch.bfloat16) if settings.autocast else lambda model: model

    def in_our_layout(axis: int, results: Sequence[Tensor]) -> list[Tensor]:
        y, dx, dweight, *rest = results
        return [y, dx, dweight.view(layer.weight.transpose(-1, axis).shape).transpose(-1, axis), *rest]

    features, weight = v.new_empty(rows, inputs * centres).normal_(), layer.weight.detach().flatten(1).to(v.dtype)
    for task in settings.tasks:
        contestants = []
        for label, role, model in models:
            if task == INFERENCE:
                contestant = Contestant(label, role, partial(_infer, lowered(model), x.detach()))
            else:
                contestant = Contestant(label, role, partial(_train, lowered(model), [x, *model.parameters()], v))
                if role in ("eager", "compiled"):
                    contestant.comparable = partial(in_our_layout, model.axis)
            contestants.append(contestant)
        products = [(features, weight.T)] + [(v, weight), (v.T, features)] * (task == TRAINING)
        contestants.append(Contestant("dense GEMM", "context", partial(_multiply, products)))
        yield Race("layers", f"{name}: {shape}", task, contestants, settings.tolerance)


def branch_races(name: str, shape: Shape, settings: Settings) -> Iterator[Race]:
    """Our layer, and beside it the same with a SiLU base branch."""
    x, v = (torch.rand(shape.rows, width, **settings.factory) for width in shape[1:3])
    x.requires_grad_()
    contestants, kinds = [], [("no branch", "ours", None), ("with a SiLU branch", "context", nn.SiLU())]
    for label, role, activation in kinds:
        keywords = {"basis": settings.basis, "backend": settings.backend, **settings.factory}
        layer = PUKANLayer(*shape[1:], domain=(0, 1), base_activation=activation, **keywords)
        contestants.append(Contestant(label, cast(Role, role), partial(_train, layer, [x, *layer.parameters()], v)))
    yield Race("base branch", f"{name}: {shape}", TRAINING, contestants, settings.tolerance)


def network_races(rows: int, widths: list[int], centres: int, settings: Settings) -> Iterator[Race]:
    """A network's output, and a training step without the optimiser. The MLP has the same widths."""
    network = PUKAN(widths, centres, domain=(0, 1), init="paper", backend=settings.backend, **settings.factory)
    x, target = (torch.rand(rows, width, **settings.factory) for width in (widths[0], widths[-1]))
    models: list[tuple[str, Role, Any]] = [(network.layers[0].backend_for(x), "ours", network)]  # type: ignore[operator]
    for layout, axis in LAYOUTS.items():
        models += _eager_and_compiled(layout, plain_network(network.layers, axis), settings)
    mlp = [part for pair in pairwise(widths) for part in (nn.Linear(*pair, **settings.factory), nn.Tanh())]
    models.append(("MLP", "context", nn.Sequential(*mlp[:-1])))

    def step(model: nn.Module, parameters: list[nn.Parameter]) -> list[Tensor]:
        return loss_and_gradients(nn.functional.mse_loss(model(x), target), parameters)

    for task in settings.tasks:
        contestants = [
            Contestant(name, role, partial(step, m, list(m.parameters())), sorted_values)
            if task == TRAINING
            else Contestant(name, role, partial(_infer, m, x))
            for name, role, m in models
        ]
        label = "training step" if task == TRAINING else task
        yield Race("network", f"{rows}, {widths}, G {centres}", label, contestants, settings.tolerance)


def swap_races(
    name: str, layer: Callable[[int, int], nn.Module], rows: int, width: int, settings: Settings
) -> Iterator[Race]:
    """Another library's layer, as it is and after `accelerate`."""
    original = layer(width, width).to(**settings.factory)
    accelerated = copy.deepcopy(original)
    accelerate(accelerated)
    x, v = (
        torch.randn(rows, width, **settings.factory, requires_grad=True),
        torch.randn(rows, width, **settings.factory),
    )
    models: list[tuple[str, Role, Any]] = [("accelerate", "ours", accelerated)]
    contestants = [
        Contestant(label, role, partial(_train, model, [x, *[p for p in model.parameters() if p.requires_grad]], v))
        for label, role, model in models + _eager_and_compiled("original", original, settings)
    ]
    yield Race("swap", f"{name} stand-in: {rows}, {width}→{width}", TRAINING, contestants, settings.tolerance)


def _eager_and_compiled(label: str, model: nn.Module, settings: Settings) -> list[tuple[str, Role, nn.Module]]:
    models: list[tuple[str, Role, Any]] = [(f"eager {label}", "eager", model)]
    if settings.compile:
        models.append((f"compiled {label}", "compiled", torch.compile(model, dynamic=False, fullgraph=True)))
    return models


def _infer(model: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [model(x)]


def _train(model: nn.Module, leaves: list[Tensor], v: Tensor) -> list[Tensor]:
    """Forward from leaves[0], and backward to all the leaves."""
    y = model(leaves[0])
    return [y, *torch.autograd.grad(y, leaves, v)]


def _multiply(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [left @ right for left, right in pairs]


def loss_and_gradients(loss: Tensor, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [loss, *torch.autograd.grad(loss, parameters)]


def sorted_values(results: Sequence[Tensor]) -> list[Tensor]:
    """A form of the gradients that is the same in either layout."""
    return [result.flatten().sort().values for result in results]
