"""Results on disk, so that a peer runs once."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .problems import Problem


def cached(folder: Path, run: Callable[[Problem, int], Any], name: str, problem: Problem, seed: int) -> Any:
    path = folder / run.__name__ / f"{name}, seed {seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run(problem, seed)))
    return json.loads(path.read_text())
