"""The training loop and the plot that the two PDE examples share."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

from pukan_triton import PUKAN


def solve(
    loss: Callable[[nn.Module], Tensor],
    exact: Callable[[Tensor], Tensor],
    domain: Sequence[tuple[float, float]],
    second_axis: str,
    steps: int,
    picture: Path,
    seed: int = 0,
    init: str = "lines",
) -> float:
    """Train the paper's network with AdamW and then L-BFGS, and return its RMSE."""
    torch.manual_seed(seed)
    model = PUKAN([2, 12, 12, 1], scale=2, domain=domain, init=init)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=steps // 3, line_search_fn="strong_wolfe")
    mesh = torch.cartesian_prod(*[torch.linspace(lo, hi, 101) for lo, hi in domain])

    def closure() -> Tensor:
        model.zero_grad()
        (value := loss(model)).backward()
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
        axes.set(title=title, xlabel="x", ylabel=second_axis)
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture)
    print(f"saved {picture}")
    return rmse
