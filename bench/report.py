"""Results as a table, a file and a plot."""

import json
import platform
import re
import statistics
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from pukan_triton.__main__ import versions
from pukan_triton.tools.markdown import table

Record = dict[str, Any]


class Line(NamedTuple):
    """One of our contestants, beside the best eager and the best compiled one of its race."""

    ours: Record
    eager: Record | None
    compiled: Record | None
    context: dict[str, float]

    @property
    def speedup(self) -> float:
        return min((r["ms"] for r in (self.eager, self.compiled) if r), default=float("nan")) / self.ours["ms"]


def environment(device: torch.device) -> Record:
    cpu_info = Path("/proc/cpuinfo")
    cpu = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    cpu_name = f"{cpu[0] if cpu else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name,
        "threads": torch.get_num_threads(),
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        **versions("pukan_triton", "torch", "triton", "inkan"),
    }


def lines(records: list[Record]) -> list[Line]:
    def line(ours: Record) -> Line:
        race = [r for r in records if all(r[key] == ours[key] for key in ("suite", "case", "task"))]
        eager, compiled = (
            min((r for r in race if r["role"] == role), key=lambda r: r["ms"], default=None)
            for role in ("eager", "compiled")
        )
        return Line(ours, eager, compiled, {r["contestant"]: r["ms"] for r in race if r["role"] == "context"})

    return [line(record) for record in records if record["role"] == "ours"]


def tables(records: list[Record]) -> str:
    """One Markdown table for each task. A ratio is the other's time over ours."""
    groups: dict[tuple[str, str], list[Line]] = {}
    for line in lines(records):
        groups.setdefault((line.ours["suite"], line.ours["task"]), []).append(line)
    return "\n".join(_table(f"{suite}, {task}", group) for (suite, task), group in groups.items())


def _table(title: str, group: list[Line]) -> str:
    context = list(dict.fromkeys(name for line in group for name in line.context))
    rows = [[title, "ours", "ms", "eager", "compiled", *context, "MiB: ours / eager / compiled"]]
    for line in group:
        others = [r and r["ms"] for r in (line.eager, line.compiled)] + [line.context.get(name) for name in context]
        memory = " / ".join(f"{r['peak_mib']:.1f}" if r else "-" for r in line[:3] if not isinstance(r, tuple))
        ratios = [f"{ms / line.ours['ms']:.2f}×" if ms else "-" for ms in others]
        rows.append([line.ours["case"], line.ours["contestant"], f"{line.ours['ms']:.4g}", *ratios, memory])
    text = table(rows) + "\n"
    if len(group) > 1 and group[0].ours["suite"] == "layers":
        mean = statistics.geometric_mean(line.speedup for line in group)
        text += f"\nGeometric mean over the faster baseline: {mean:.2f}×\n"
    return text


def save(stem: Path, about: Record, records: list[Record]) -> None:
    """Write stem.json, stem.md and stem.png."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    rows = ",\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    Path(f"{stem}.json").write_text(f'{{"about": {json.dumps(about)}, "records": [\n{rows}\n]}}\n', encoding="utf-8")
    Path(f"{stem}.md").write_text(tables(records), encoding="utf-8")
    _plot(about, lines(records)).savefig(f"{stem}.png", dpi=110)


def _plot(about: Record, results: list[Line]) -> Figure:
    results = [line for line in results if line.eager or line.compiled]
    results = sorted(results, key=lambda line: (line.ours["suite"], line.ours["task"]))
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(results)), layout="constrained")
    axes = figure.subplots()
    tasks = list(dict.fromkeys(line.ours["task"] for line in results))
    for colour, task in enumerate(tasks):
        places = [k for k, line in enumerate(results) if line.ours["task"] == task]
        bars = axes.barh(places, [results[k].speedup for k in places], color=f"C{colour}", label=task)
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [f"{r.ours['case']} ({r.ours['contestant']})" for r in results], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed-up over the faster of eager and compiled PyTorch", title=about["hardware"])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.margins(x=0.08)
    if tasks:
        figure.legend(loc="outside lower center", ncols=len(tasks), fontsize=8)
    return figure
