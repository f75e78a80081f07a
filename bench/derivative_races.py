"""Races of derivatives in x: PDE steps up to fourth order, and torch.func."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, jvp, vmap

from pukan_triton import PUKAN, derivatives

from .baselines import LAYOUTS, forward_laplacian, plain_network
from .measure import Contestant, Race, Role
from .races import Settings, loss_and_gradients, sorted_values

Residual = Callable[[Any, Tensor], Tensor]  # from a model and the points


def helmholtz_races(basis: str, points: int, settings: Settings) -> Iterator[Race]:
    """A loss-and-gradient step on the residual of the Helmholtz equation."""
    network, x = _problem(2, points, settings, basis=basis)
    source = torch.randn(points, 1, **settings.factory)

    def step(name: str, role: Role, method: Callable, model: nn.Module) -> Contestant:
        return _step(name, role, partial(_helmholtz, method, source), model, x)

    contestants = [step("derivatives", "ours", _swept, network), step("nested autograd", "ours", _nested, network)]
    for layout, plain in _plain(network):
        contestants.append(step(f"eager nested autograd {layout}", "eager", _nested, plain))
        if settings.compile:
            contestants.append(step(f"compiled forward Laplacian {layout}", "compiled", _compiled_laplacian(), plain))
    # Autograd through the baseline's |s| loses digits beside a centre.
    yield _race(f"{_case(network, x)}, {basis}", "Helmholtz step", contestants, settings)


def wrapped_races(inputs: int, points: int, settings: Settings) -> Iterator[Race]:
    """The same step with scaled inputs and a hard boundary constraint, beside the network alone."""
    network, x = _problem(inputs, points, settings)
    lo, hi = -torch.ones_like(x[0]), torch.ones_like(x[0])

    def wrapped(method: Callable, network: nn.Module, x: Tensor) -> Tensor:
        def model(x: Tensor) -> Tensor:
            return ((x - lo) * (hi - x)).prod(1, keepdim=True) * network((x - lo) / (hi - lo))

        return _helmholtz(method, 1, model, x)

    contestants = [
        _step("derivatives", "ours", partial(wrapped, _swept), network, x),
        _step("nested autograd", "ours", partial(wrapped, _nested), network, x),
        _step("bare network", "context", partial(_helmholtz, _swept, 1), network, x),
    ]
    yield _race(_case(network, x), "wrapped network", contestants, settings)


def laplacian_races(inputs: int, points: int, settings: Settings) -> Iterator[Race]:
    """The same step with the Laplacian alone, beside the sweep that keeps each second derivative."""
    network, x = _problem(inputs, points, settings)

    def step(name: str, role: Role, method: Callable, model: nn.Module) -> Contestant:
        return _step(name, role, partial(_helmholtz, method, 1), model, x)

    contestants = [
        step("laplacian=True", "ours", partial(_swept, laplacian=True), network),
        step("default sweep", "context", _swept, network),
    ]
    for layout, plain in _plain(network):
        contestants.append(step(f"eager forward Laplacian {layout}", "eager", forward_laplacian, plain))
        if settings.compile:
            contestants.append(step(f"compiled forward Laplacian {layout}", "compiled", _compiled_laplacian(), plain))
    yield _race(_case(network, x), "Laplacian alone", contestants, settings)


def order_races(equation: str, points: int, settings: Settings) -> Iterator[Race]:
    """A step on an equation of third or fourth order."""
    inputs, by_autograd, by_sweeps = EQUATIONS[equation]
    network, x = _problem(inputs, points, settings, scale=3)
    contestants = [
        _step("derivatives twice", "ours", by_sweeps, network, x),
        _step("nested autograd", "ours", by_autograd, network, x),
        *[
            _step(f"eager nested autograd {layout}", "eager", by_autograd, plain, x)
            for layout, plain in _plain(network)
        ],
    ]
    yield _race(f"{equation}: {_case(network, x)}", "higher orders", contestants, settings)


def transform_races(points: int, settings: Settings) -> Iterator[Race]:
    """torch.func, and a plain training step, on the kernels and on the reference."""
    network, x = _problem(2, points, settings)
    reference = copy.deepcopy(network)
    for layer in reference.layers:
        layer.backend = "reference"  # type: ignore[assignment]
    models: list[tuple[str, Role, nn.Module]] = [("kernels", "ours", network), ("reference", "ours", reference)]
    models += [(f"eager {layout}", "eager", plain) for layout, plain in _plain(network)]
    for name, use in TRANSFORMS.items():
        contestants = [Contestant(label, role, partial(use, model, x), sorted_values) for label, role, model in models]
        yield Race("transforms", f"{name}: {_case(network, x)}", "one call", contestants, max(settings.tolerance, 1e-3))


def _problem(inputs: int, points: int, settings: Settings, **keywords: Any) -> tuple[PUKAN, Tensor]:
    keywords |= {"domain": (0, 1), "init": "paper", "backend": settings.backend, **settings.factory}
    return PUKAN([inputs, 12, 12, 1], **keywords), torch.rand(points, inputs, **settings.factory)


def _plain(network: PUKAN) -> list[tuple[str, nn.Module]]:
    return [(layout, plain_network(network.layers, axis)) for layout, axis in LAYOUTS.items()]


def _case(network: PUKAN, x: Tensor) -> str:
    return f"{len(x)}, {[x.shape[1], *[layer.out_features for layer in network.layers]]}"


def _race(case: str, task: str, contestants: list[Contestant], settings: Settings) -> Race:
    return Race("pde", case, task, contestants, max(settings.tolerance, 1e-2))


def _step(name: str, role: Role, residual: Residual, model: nn.Module, x: Tensor) -> Contestant:
    parameters = list(model.parameters())
    return Contestant(
        name, role, lambda: loss_and_gradients(residual(model, x).square().mean(), parameters), sorted_values
    )


def _helmholtz(method: Callable, source: Tensor | float, model: Any, x: Tensor) -> Tensor:
    u, laplacian = method(model, x)
    return laplacian + 100 * u + source


def _compiled_laplacian() -> Callable:
    return torch.compile(forward_laplacian, dynamic=False, fullgraph=True)


def _swept(model: Any, x: Tensor, **request: Any) -> tuple[Tensor, Tensor]:
    result = derivatives(model, x, **request)
    return result.value, result.laplacian


def _nested(model: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    u = model(x := x.detach().requires_grad_())
    return u, _laplacian(u, x)


def _slopes(u: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def _laplacian(u: Tensor, x: Tensor) -> Tensor:
    slopes = _slopes(u, x)
    first, *others = (_slopes(slopes[:, k], x)[:, k] for k in range(x.shape[1]))
    return sum(others, first).unsqueeze(1)


def _kdv_by_autograd(model: Any, x: Tensor) -> Tensor:
    """u_t + 6 u u_x + u_xxx."""
    u = model(x := x.detach().requires_grad_())
    u_x, u_t = _slopes(u, x).unbind(1)
    return u_t + 6 * u[:, 0] * u_x + _slopes(_slopes(u_x, x)[:, 0], x)[:, 0]


def _kdv_by_sweeps(model: Any, x: Tensor) -> Tensor:
    def value_and_slope(x: Tensor) -> Tensor:
        u = derivatives(model, x, laplacian=[0])
        return torch.cat([u.value, u.gradient[..., 0]], dim=1)

    both = derivatives(value_and_slope, x, laplacian=[0])
    return both.gradient[:, 0, 1] + 6 * both.value.prod(1) + both.laplacian[:, 1]


def _biharmonic_by_autograd(model: Any, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return _laplacian(_laplacian(model(x), x), x)


def _biharmonic_by_sweeps(model: Any, x: Tensor) -> Tensor:
    return derivatives(lambda x: derivatives(model, x, laplacian=True).laplacian, x, laplacian=True).laplacian


EQUATIONS: dict[str, tuple[int, Residual, Residual]] = {
    "KdV": (2, _kdv_by_autograd, _kdv_by_sweeps),
    "beam": (1, _biharmonic_by_autograd, _biharmonic_by_sweeps),
    "plate": (2, _biharmonic_by_autograd, _biharmonic_by_sweeps),
}


def _per_sample_gradients(model: nn.Module, x: Tensor) -> Sequence[Tensor]:
    def loss(weights: dict[str, Tensor], row: Tensor) -> Tensor:
        return functional_call(model, weights, row).square().sum()

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return list(vmap(grad(loss), (None, 0))(weights, x).values())


TRANSFORMS: dict[str, Callable[[nn.Module, Tensor], Sequence[Tensor]]] = {
    "training step": lambda model, x: loss_and_gradients(model(x).square().mean(), list(model.parameters())),
    "vmap": lambda model, x: [vmap(model)(x)],
    "jvp": lambda model, x: jvp(model, (x,), (x,)),
    "vmap(hessian)": lambda model, x: [vmap(hessian(model))(x)],
    "per-sample gradients": _per_sample_gradients,
}
