"""For `convert`: check that a layer's own code computes what a reading says. Most are pasted, and many edited."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import modes
from ..fitting.least_squares import relative_error
from .readings import Reading, evenly_spaced
from .report import Unsupported

_TOLERANCE = 1e-6  # in float64, so only a float32 constant in the layer's code comes near it
_ROWS = 32


def verified_reading(layer: nn.Module, reader: type[Reading]) -> Reading:
    """The variant that agrees with the layer's code, on a float64 copy with random parameters. Raises `Unsupported`."""
    for name, module in layer.named_modules():
        if modes.has_hooks(module) or "forward" in vars(module):
            raise Unsupported(f"{name or 'it'} has a hook or a patched forward")
        if parametrize.is_parametrized(module):
            raise Unsupported(f"{name or 'it'} is parametrized")
    if any(tensor.is_meta for tensor in layer.parameters()):
        raise Unsupported("it is on the meta device")
    reasons = []
    for variant in reader.variants:
        try:
            with isolated(next(layer.parameters()).device):
                _compare(reading := reader(layer, variant))
            return reading
        except Unsupported as reason:
            reasons.append(reason)
        except Exception as error:  # foreign code, which may raise anything
            reasons.append(Unsupported(f"probing it raised {type(error).__name__}: {error}".splitlines()[0]))
    raise reasons[0]


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Plain autograd, apart from the caller's random numbers, autocast and activation checkpointing."""
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def probe_inputs(reading: Reading, generator: torch.Generator, far: bool) -> Tensor:
    """Rows over the usual range and twice as far; with `far`, also rows that no clamp would let through."""
    lo, hi = reading.usual_range()
    unit = torch.rand(_ROWS, reading.coefficients().shape[1], generator=generator, dtype=torch.float64, device="cpu")
    stretch = torch.tensor([1.0] * 16 + [2.0] * 12 + ([4, 30, 1e3, 1e6] if far else [2.0] * 4), device="cpu")
    return ((lo + hi) / 2 + (hi - lo) * (unit - 0.5) * stretch.unsqueeze(1)).to(reading.knots)


def _compare(original: Reading) -> None:
    from .accelerated import original_class  # these import torch's compiler, which takes a second
    from .rewriting.planning import plan

    generator = torch.Generator().manual_seed(0)
    twin = copy.deepcopy(original.layer)
    twin = (twin if original.knots.is_cuda else twin.cpu()).double()  # other devices may have no float64
    reading = type(original)(twin, original.variant)
    with contextlib.suppress(Unsupported):  # take the knots' rounding out of the comparison
        original.grid()
        reading.knots.data = evenly_spaced(reading.knots.detach())
    features, forward = reading.features(), original_class(twin).forward

    def contract(z: Tensor, coefficients: Tensor) -> Tensor:
        return features(z.cpu()).flatten(-2).to(z) @ coefficients.flatten(1).T

    def own(x: Tensor) -> Tensor:
        y = forward(twin, x)
        if reading.returns_tuple != (isinstance(y, tuple) and len(y) == 4):
            raise Unsupported("its code returns another shape")
        return y[0] if reading.returns_tuple else y

    def ours(x: Tensor) -> Tensor:
        return reading.output(x, contract)

    x = probe_inputs(reading, generator, far=True)
    for training in (True, False):
        if (recorded := plan(twin.train(training), forward, (x,), {})).is_lasting:
            raise Unsupported(recorded.note)
        if recorded.has_effects:
            raise Unsupported("its code keeps state or draws random numbers")
    odd = x.clone()
    odd[0], odd[1, 0], odd[2, 0] = 0, 0, 1
    parameters = [p.requires_grad_() for p in twin.parameters() if p is not reading.knots and p.is_floating_point()]
    # Today's weights, then random ones of several sizes: they show up a threshold or clamp that training would reach
    # later, and an adapter that starts at zero.
    for size in (0, 1e-3, 1e3, 1.0):
        for parameter in parameters if size else ():
            parameter.data = size * torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
        with torch.no_grad():
            _compare_values(own, ours, odd)
    for training in (True, False):
        twin.train(training)
        _compare_gradients(own, ours, x, parameters, generator)


def _compare_values(own: Callable, ours: Callable, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both results, with large rows scaled down so that they do not drown the others."""
    given = x.clone()
    expected, result = own(given), ours(x)
    if (
        not isinstance(expected, Tensor)
        or expected.shape != result.shape
        or not given.allclose(x, 0, 0, equal_nan=True)
    ):
        raise Unsupported("its code returns another shape, or changes its input")
    if not torch.equal(expected.isnan(), result.isnan()):
        raise Unsupported("its code treats NaN in another way")
    row_size = expected.detach().abs().amax(-1, keepdim=True).clamp(min=1)
    expected, result = expected / row_size, result / row_size
    if (error := relative_error(result.nan_to_num(), expected.nan_to_num())) > _TOLERANCE:
        raise Unsupported(f"its code computes another function (off by {error:.1e})")
    return expected, result


def _compare_gradients(
    own: Callable, ours: Callable, x: Tensor, parameters: list[Any], generator: torch.Generator
) -> None:
    x = x.clone().requires_grad_()
    outputs = _compare_values(own, ours, x)
    v = torch.randn(outputs[0].shape, generator=generator, device="cpu").to(x)
    expected, results = (torch.autograd.grad(y, [x, *parameters], v, allow_unused=True) for y in outputs)
    for wanted, got in zip(expected, results, strict=True):
        both = wanted is not None and got is not None
        if relative_error(got, wanted) > _TOLERANCE if both else wanted is not got:
            raise Unsupported("its code gives other gradients")
