"""Solve u_tt = u_xx on (0, 1) × (0, 3) for a string with fixed ends. The exact solution is our own choice."""

from pathlib import Path

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor, nn, pi

from pukan_triton import PUKAN, derivatives

DOMAIN = ((0.0, 1.0), (0.0, 3.0))


def exact(points: Tensor) -> Tensor:
    x, t = points.split(1, dim=1)
    return torch.sin(pi * x) * torch.cos(pi * t)


def collocation() -> tuple[Tensor, Tensor, Tensor]:
    """Points inside, at the ends, and at t = 0."""
    inside = torch.quasirandom.SobolEngine(2).draw(1000) * torch.tensor([1, 3])
    ends = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.linspace(0, 3, 150))
    return inside, ends, torch.cartesian_prod(torch.linspace(0, 1, 100), torch.zeros(1))


def loss(model: nn.Module, inside: Tensor, ends: Tensor, start: Tensor) -> Tensor:
    u_xx, u_tt = derivatives(model, inside).second.unbind(-1)
    u0 = derivatives(model, start)
    conditions = (model(ends), u0.value - exact(start), u0.gradient[..., 1] / pi)
    return (u_tt - u_xx).square().mean() + 100 * sum(misfit.square().mean() for misfit in conditions)


def main(steps: int = 6000, picture: Path = Path("results/wave_equation.png")) -> float:
    torch.manual_seed(0)
    model, points = PUKAN([2, 12, 12, 1], scale=2, domain=DOMAIN), collocation()
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=steps // 3, line_search_fn="strong_wolfe")
    mesh = torch.cartesian_prod(*[torch.linspace(lo, hi, 101) for lo, hi in DOMAIN])

    def closure() -> Tensor:
        model.zero_grad()
        (value := loss(model, *points)).backward()
        return value

    for optimiser, calls in ((adam, steps), (lbfgs, 1)):
        for _ in range(calls):
            optimiser.step(closure)  # type: ignore[arg-type]
        u = model(mesh).detach()
        rmse = (u - exact(mesh)).square().mean().sqrt().item()
        print(f"RMSE {rmse:.1e} after {type(optimiser).__name__}")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title, values in zip(figure.subplots(1, 2), ("solution", "error"), (u, u - exact(mesh)), strict=True):
        figure.colorbar(axes.tripcolor(*mesh.T, values[:, 0], cmap="RdBu_r", norm=CenteredNorm()))
        axes.set(title=title, xlabel="x", ylabel="t")
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture)
    print(f"saved {picture}")
    return rmse


if __name__ == "__main__":
    main()
