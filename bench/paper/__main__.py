"""Train with and without normalisation at the same eps, over several seeds. Run it again to resume."""

import argparse
import itertools
import json
import multiprocessing
from pathlib import Path

import torch
from tqdm import tqdm

from . import figures
from .experiments import Setup, sweeps, train

Run = tuple[Setup, bool, int]


def _train(run: Run) -> tuple[str, list[float]]:
    return repr(run), train(*run)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.paper", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a minute: fewer settings and seeds, and short runs")
    parser.add_argument("--seeds", type=int, help="default: 5, or 2 with --quick")
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    parser.add_argument("--out", type=Path, default=Path("results/paper"), help="a folder")
    options = parser.parse_args()
    seeds, chosen = range(options.seeds or (2 if options.quick else 5)), sweeps(options.quick)
    setups = list(dict.fromkeys(setup for sweep in chosen for setup in sweep.setups))

    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "runs.json"
    done: dict[str, list[float]] = json.loads(log.read_text()) if log.exists() else {}
    runs = list(itertools.product(setups, (False, True), seeds))
    remaining = [run for run in runs if repr(run) not in done]
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        for key, curve in tqdm(
            pool.imap_unordered(_train, remaining), initial=len(runs) - len(remaining), total=len(runs)
        ):
            done[key] = curve
            log.with_suffix(".new").write_text(json.dumps(done))
            log.with_suffix(".new").replace(log)  # an interruption never leaves half a file

    curves = {
        setup: torch.tensor([[done[repr((setup, normalize, seed))] for seed in seeds] for normalize in (False, True)])
        for setup in setups
    }
    print(figures.save(options.out, chosen, curves))
    print(f"\nSaved the tables and plots in {options.out}")


if __name__ == "__main__":
    main()
