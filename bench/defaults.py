"""How well each library trains with no keywords, at equal settings: test accuracy or R², as a mean over seeds.

Every run is 600 Adam steps on batches of 128. pykan, `efficient_kan` and `fastkan` take part if they can be imported.
Their runs take most of an hour, and are kept in the output folder for the next call.
"""

import argparse
import functools
import importlib
import importlib.util
import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits, make_friedman1
from torch import Tensor, nn
from tqdm import tqdm

from examples import franke, helmholtz, wave_equation
from pukan_triton import PUKAN, PUKANLayer
from pukan_triton.tools.markdown import table

from .stand_ins import stack

Build = Callable[[Sequence[int]], nn.Module]
SIZES = ((2, 8), (2, 32), (2, 256), (4, 32), (4, 128), (8, 32), (10, 8), (10, 64))  # layers, and hidden width
RATES = (1e-3, 1e-2)


def _peer(module: str, name: str, **keywords: Any) -> Build:
    return lambda widths: getattr(importlib.import_module(module), name)(list(widths), **keywords)


def _pykan(widths: Sequence[int]) -> nn.Module:
    """It reseeds torch, so it is given a seed. `speed` turns off its symbolic branch and its records."""
    return _peer("kan", "KAN", seed=int(torch.randint(2**31, ())), auto_save=False)(widths).speed()  # type: ignore[operator]


OURS: dict[str, Build] = {"PUKAN": PUKAN, "lone layers": lambda widths: stack(PUKANLayer, widths)}
PEERS: dict[str, tuple[str, Build]] = {  # with the module that each needs
    "efficient-kan": ("efficient_kan", _peer("efficient_kan", "KAN")),
    "FastKAN": ("fastkan", _peer("fastkan", "FastKAN")),
    "pykan": ("kan", _pykan),
}


class Setting(NamedTuple):
    task: str
    depth: int
    width: int
    rate: float


class Transformer(nn.Module):
    """Two blocks over a digit's eight rows, with a KAN for each block's feed-forward part."""

    def __init__(self, build: Build, depth: int, width: int) -> None:
        super().__init__()
        self.embed, self.positions, self.head = nn.Linear(8, 32), nn.Parameter(torch.randn(8, 32)), nn.Linear(32, 10)
        self.attentions = nn.ModuleList(nn.MultiheadAttention(32, 4, batch_first=True) for _ in range(2))
        self.kans = nn.ModuleList(build([32, *[width] * (depth - 1), 32]) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        def norm(tokens: Tensor) -> Tensor:
            return nn.functional.layer_norm(tokens, (32,))

        x = self.embed(x.view(-1, 8, 8)) + self.positions
        for attention, kan in zip(self.attentions, self.kans, strict=True):
            x = x + attention(*[norm(x)] * 3, need_weights=False)[0]
            x = x + kan(norm(x).flatten(0, 1)).view_as(x)
        return self.head(norm(x).mean(1))


@functools.cache
def dataset(task: str) -> tuple[Tensor, Tensor]:
    """Friedman's first problem with unit noise, standardised; or scikit-learn's digits, with pixels from 0 to 1."""
    if task == "Friedman":
        x, y = (torch.tensor(array).float() for array in make_friedman1(2000, noise=1.0, random_state=0))
        return (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std()).unsqueeze(1)
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def score(build: Build, setting: Setting, seed: int, steps: int = 600) -> float:
    """On a held-out quarter of the rows, in points."""
    (x, y), (task, depth, width, rate) = dataset(setting.task), setting
    generator = torch.Generator().manual_seed(seed)
    train, test = torch.randperm(len(x), generator=generator).split(len(x) - len(x) // 4)
    torch.manual_seed(seed)
    widths = [x.shape[1], *[width] * (depth - 1), 1 if task == "Friedman" else 10]
    model = Transformer(build, depth, width) if task == "transformer" else build(widths)
    loss = nn.functional.mse_loss if task == "Friedman" else nn.functional.cross_entropy
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    for batch in train[torch.randint(len(train), (steps, 128), generator=generator)]:
        optimiser.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        predicted = model.eval()(x[test])
    if task == "Friedman":
        return 100 * float(1 - (predicted - y[test]).square().mean() / y[test].var())
    return 100 * float((predicted.argmax(1) == y[test]).float().mean())


def settings() -> list[Setting]:
    sizes = [(task, *size) for task in ("digits", "Friedman") for size in SIZES] + [("transformer", 2, 64)]
    return [Setting(*size, rate) for size in sizes for rate in RATES]


def compare_starts(seeds: int, out: Path) -> None:
    """The examples' errors from the default start and from the paper's."""
    examples: dict[str, Callable[..., float]] = {
        "Franke": franke.main,
        "Helmholtz": functools.partial(helmholtz.main, picture=out / "helmholtz.png"),
        "wave": functools.partial(wave_equation.main, picture=out / "wave.png"),
    }
    rows = [["median RMSE", "default", "paper"]]
    for name, example in examples.items():
        errors = [[example(seed=seed, init=init) for seed in range(seeds)] for init in ("lines", "paper")]
        rows.append([name, *[f"{statistics.median(by_seed):.1e}" for by_seed in errors]])
    print(table(rows))


def main() -> None:
    builds = {**OURS, **{name: build for name, (module, build) in PEERS.items() if importlib.util.find_spec(module)}}
    parser = argparse.ArgumentParser(prog="python -m bench.defaults", description=__doc__)
    parser.add_argument("--only", choices=list(builds), action="append", help="run only these libraries")
    parser.add_argument("--starts", action="store_true", help="compare with the paper's start on the examples instead")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/defaults"), help="a folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    if options.starts:
        return compare_starts(options.seeds, options.out)

    columns = []
    for name in options.only or builds:
        log = options.out / f"{name}.json"
        runs = json.loads(log.read_text()) if log.exists() and name in PEERS else {}
        for setting, seed in tqdm(list(itertools.product(settings(), range(options.seeds))), name):
            if (key := str((*setting, seed))) not in runs:
                runs[key] = score(builds[name], setting, seed)
                log.write_text(json.dumps(runs))
        means = [statistics.mean(runs[str((*s, seed))] for seed in range(options.seeds)) for s in settings()]
        columns.append([name, *[f"{mean:.1f}" for mean in means]])
    labels = [("task", "layers", "width", "rate"), *[tuple(map(str, setting)) for setting in settings()]]
    print(table([(*label, *cells) for label, *cells in zip(labels, *columns, strict=True)]))


if __name__ == "__main__":
    main()
