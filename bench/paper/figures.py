"""The experiments' plots and tables. `curves[setup]` is validation RMSE by (normalised or not, seed, check)."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from examples.franke import halton
from pukan_triton import scale_interval
from pukan_triton.tools.markdown import table

from .experiments import CHECKS, Setup, Sweep

Curves = dict[Setup, Tensor]


def save(folder: Path, sweeps: list[Sweep], curves: Curves) -> str:
    """Write the plots and summary.md, and return the latter's text."""
    for group in dict.fromkeys(sweep.group for sweep in sweeps):
        members = [sweep for sweep in sweeps if sweep.group == group]
        figure, panels = _panels(len(members))
        for axes, sweep in zip(panels, members, strict=True):
            _plot_sweep(axes, sweep, curves)
        _finish(figure, folder / f"{group}.png")

    typical = [min(s.setups, key=lambda setup: abs(setup.scale - 1.5)) for s in sweeps if s.group in ("scale", "pde")]
    figure, panels = _panels(len(typical))
    for axes, setup in zip(panels, typical, strict=True):
        _bands(axes, torch.arange(1, CHECKS + 1) * (setup.steps // CHECKS), curves[setup].mT)
        axes.set(title=f"{setup.target}, scale {setup.scale}", xlabel="step", ylabel="validation RMSE")
    _finish(figure, folder / "training.png")

    summary = f"{_errors(sweeps, curves)}\n\n{_sensitivity(sweeps, curves)}\n"
    (folder / "summary.md").write_text(summary, encoding="utf-8")
    return summary


def _best(curves: Tensor) -> Tensor:
    return curves.nan_to_num(torch.inf).amin(-1)


def _median(values: Tensor) -> Tensor:
    return values.quantile(0.5, dim=-1)


def _errors(sweeps: list[Sweep], curves: Curves) -> str:
    """Best RMSE as median (least to most over seeds), and how far the late checks stray above the best so far."""
    rows: list[tuple[str, ...]] = [
        ("experiment", "setting", "unnormalised", "normalised", "ratio", "seeds apart", "late spikes")
    ]
    for sweep in sweeps:
        for setup in sweep.setups:
            best = _best(curves[setup])
            spreads = [f"{_median(form):.1e} ({form.min():.1e} to {form.max():.1e})" for form in best]
            apart = "better" if best[1].max() < best[0].min() else "worse" if best[1].min() > best[0].max() else "no"
            excess = (curves[setup] / curves[setup].cummin(-1).values)[..., CHECKS // 2 :]
            spikes = " → ".join(f"{value:.2f}" for value in _median(excess.log().mean(-1).exp()))
            ratio = f"{_median(best[0]) / _median(best[1]):.2f}"
            rows.append(
                (
                    f"{sweep.title}, {setup.basis}",
                    f"{sweep.field} {getattr(setup, sweep.field)}",
                    *spreads,
                    ratio,
                    apart,
                    spikes,
                )
            )
    return table(rows)


def _sensitivity(sweeps: list[Sweep], curves: Curves) -> str:
    """The worst median error over the best, among the scales in the interval and among all."""
    rows: list[tuple[str, ...]] = [("experiment", "worst / best scale in the interval", "over all scales")]
    for sweep in sweeps:
        if sweep.group in ("scale", "matern52"):
            medians = torch.stack([_median(_best(curves[setup])) for setup in sweep.setups])
            low, high = scale_interval(sweep.setups[0].centres, basis=sweep.setups[0].basis)
            inside = medians[[low <= setup.scale <= 1.02 * high for setup in sweep.setups]]
            ranges = [
                " → ".join(f"{r:.1f}" for r in m.amax(0) / m.amin(0)) if len(m) else "-" for m in (inside, medians)
            ]
            rows.append((f"{sweep.title}, {sweep.setups[0].basis}", *ranges))
    return table(rows)


def _plot_sweep(axes: Axes, sweep: Sweep, curves: Curves) -> None:
    first, values = sweep.setups[0], [getattr(setup, sweep.field) for setup in sweep.setups]
    best = torch.stack([_best(curves[setup]) for setup in sweep.setups], dim=1)
    if sweep.group in ("scale", "matern52"):
        _bands(axes, torch.tensor(values) / (first.centres - 1), best, "o")
        low, high = scale_interval(first.centres, basis=first.basis, x=halton(first.samples))
        axes.axvspan(
            low / (first.centres - 1), high / (first.centres - 1), color="0.9", zorder=0, label="scale_interval"
        )
        axes.set(xlabel="eps")
    else:
        _bands(axes, torch.arange(len(values)), best, "o")
        axes.set_xticks(range(len(values)), [str(value).replace(" ", "") for value in values], fontsize=8)
        axes.set(xlabel=sweep.field)
    axes.set(title=sweep.title, ylabel="best validation RMSE")


def _bands(axes: Axes, x: Tensor, values: Tensor, marker: str = "") -> None:
    """values is (form, x, seed): a line for the median, and a band from the least to the most."""
    for form, label in zip(values, ("unnormalised", "normalised"), strict=True):
        axes.semilogy(x, _median(form), marker=marker, markersize=4, label=label)
        axes.fill_between(x, form.amin(-1), form.amax(-1), alpha=0.25)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count in (2, 4) else 3 if count < 7 else 4
    rows = -(-count // columns)
    figure = Figure(figsize=(max(9, 3.6 * columns), 0.3 + 2.9 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _finish(figure: Figure, path: Path) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)
