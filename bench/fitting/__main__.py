"""The time to a given error, as medians over seeds. Times are one thread's CPU seconds.

The peers' runs take most of an hour, and are kept in the output folder for the next call. torch-levenberg-marquardt,
scimba and pykan take part if they can be imported.
"""

import argparse
from pathlib import Path

import torch

from pukan_triton.tools.markdown import table

from . import races, tables

PARTS = {
    "optimisers": races.optimisers,
    "untuned": races.untuned,
    "pykan": races.against_pykan,
    "formulas": races.formulas,
    "tables": tables.scores,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fitting", description=__doc__)
    parser.add_argument("--only", choices=list(PARTS), action="append", help="run only these parts")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results/fitting"), help="a folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in options.only or PARTS:
        print(f"\n{name}\n\n{table(PARTS[name](range(options.seeds), options.out))}", flush=True)


if __name__ == "__main__":
    main()
