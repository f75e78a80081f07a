"""Which networks are trained on what, and one training run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, pi

from examples import helmholtz, wave_equation
from examples.franke import franke, halton
from pukan_triton import PUKAN

CHECKS = 60  # validations in a run

# f_d is the paper's. The others are our own choices: smooth, oscillatory, kinked and discontinuous.
TARGETS: dict[str, Callable[[Tensor], Tensor]] = {
    "Franke": franke,
    "f_d": lambda x: (torch.sin(pi * x) + x**2 / 2).mean(1, keepdim=True).exp(),
    "oscillatory": lambda x: torch.sin(4 * pi * x[:, :1]) * torch.sin(2 * pi * x[:, 1:]),
    "cone": lambda x: (x - 0.5).norm(dim=1, keepdim=True),
    "disc": lambda x: ((x - 0.5).norm(dim=1, keepdim=True) < 0.3).float(),
}
PDES = {"Helmholtz": helmholtz, "wave": wave_equation}


@dataclass(frozen=True)
class Setup:
    """All of a run but its seed and its normalisation."""

    target: str = "Franke"
    scale: float = 1.5
    basis: str = "gaussian"
    centres: int = 20
    samples: int = 1000
    widths: tuple[int, ...] = (2, 12, 12, 1)
    steps: int = 3000


@dataclass(frozen=True)
class Sweep:
    """One panel: setups that differ in one field."""

    group: str
    field: str
    setups: tuple[Setup, ...]
    name: str = ""

    @property
    def title(self) -> str:
        return self.name or self.setups[0].target


def sweeps(quick: bool) -> list[Sweep]:
    def sweep(group: str, field: str, values: list, name: str = "", **fixed: object) -> Sweep:
        base = dataclasses.replace(Setup(), **fixed)  # type: ignore[arg-type]
        base = dataclasses.replace(base, steps=base.steps // 25) if quick else base
        chosen = values[1::3] if quick and len(values) > 2 else values
        return Sweep(group, field, tuple(dataclasses.replace(base, **{field: value}) for value in chosen), name)

    return [
        *[sweep("scale", "scale", [0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4], target=target) for target in TARGETS],
        *[
            sweep("matern52", "scale", [0.75, 1.09, 1.63, 2.5, 4, 6], target=t, basis="matern52")
            for t in ("Franke", "cone")
        ],
        sweep("sizes", "samples", [100, 300, 1000, 3000], "Franke: samples"),
        sweep("sizes", "centres", [5, 10, 20, 40, 80], "Franke: centres"),
        sweep("sizes", "widths", [(d, 12, 12, 1) for d in (2, 4, 8, 16)], "f_d: dimensions", target="f_d"),
        sweep("sizes", "widths", [(2, 12, 1), (2, 6, 6, 1), (2, 24, 24, 1), (2, 12, 12, 12, 1)], "Franke: widths"),
        *[sweep("pde", "scale", [1.5, 2], target=pde, steps=6000) for pde in PDES],
    ]


def train(setup: Setup, normalize: bool, seed: int) -> list[float]:
    """Validation RMSE at even intervals of a full-batch AdamW run at 1e-3. A seed gives both forms the same start."""
    torch.set_num_threads(1)  # runs share the cores among themselves
    torch.manual_seed(seed)
    pde, dimensions = PDES.get(setup.target), setup.widths[0]
    model = PUKAN(
        setup.widths,
        setup.centres,
        basis=setup.basis,
        scale=setup.scale,
        normalize=normalize,
        init="paper",
        domain=pde.DOMAIN if pde else (0, 1),
    )
    held_out = torch.rand(2000, dimensions, generator=torch.Generator().manual_seed(1))
    if pde:
        held_out, points = held_out * torch.tensor(pde.DOMAIN)[:, 1], pde.collocation()
        expected = pde.exact(held_out)
    else:
        x = halton(setup.samples, dimensions)
        y, expected = TARGETS[setup.target](x), TARGETS[setup.target](held_out)

    optimiser, curve = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), []
    for _ in range(CHECKS):
        for _ in range(setup.steps // CHECKS):
            optimiser.zero_grad()
            (pde.loss(model, *points) if pde else (model(x) - y).square().mean()).backward()
            optimiser.step()
        with torch.no_grad():
            curve.append(float(f"{(model(held_out) - expected).square().mean().sqrt():.4g}"))
    return curve
