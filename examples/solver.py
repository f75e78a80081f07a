"""The training loop and the plot that the PDE examples share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor

from pukan_triton import PUKAN

Model = Callable[[Tensor], Tensor]
WEIGHT = 1e4  # for a small loss, since L-BFGS stops once it changes by less than 1e-9


def solve(
    loss: Callable[[Any], Tensor],
    exact: Model,
    domain: Sequence[tuple[float, float]],
    second_axis: str,
    steps: int,
    picture: Path,
    seed: int = 0,
    init: str = "lines",
    scale: float = 2,
    wrap: Callable[[Model], Model] = lambda network: network,
) -> float:
    """Train the paper's network with AdamW and then L-BFGS, and return its RMSE. `wrap` adds hard constraints."""
    mesh = torch.cartesian_prod(*[torch.linspace(lo, hi, 101) for lo, hi in domain]).view(-1, len(domain))
    solution = exact(mesh)
    torch.manual_seed(seed)
    network = PUKAN([len(domain), 12, 12, solution.shape[1]], scale=scale, domain=domain, init=init)
    model = wrap(network)
    adam = torch.optim.AdamW(network.parameters(), lr=1e-3)
    lbfgs = torch.optim.LBFGS(network.parameters(), max_iter=steps // 3, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        network.zero_grad()
        (value := loss(model)).backward()
        return value

    for optimiser, calls in ((adam, steps), (lbfgs, 1)):
        for _ in range(calls):
            optimiser.step(closure)  # type: ignore[arg-type]
        u = model(mesh).detach()
        rmse = (u - solution).square().mean().sqrt().item()
        print(f"RMSE {rmse:.1e} after {type(optimiser).__name__}")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title, values in zip(figure.subplots(1, 2), ("solution", "error"), (u, u - solution), strict=True):
        if len(domain) == 1:
            axes.plot(mesh, values)
        else:
            figure.colorbar(axes.tripcolor(*mesh.T, values[:, 0], cmap="RdBu_r", norm=CenteredNorm()))
        axes.set(title=title, xlabel="x", ylabel=second_axis)
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture)
    print(f"saved {picture}")
    return rmse
