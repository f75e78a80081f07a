"""A trained network as SymPy expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from ..network import PUKAN
from ..training.data import Table
from .pruning import checked_split, one_output, pruned

_PRUNING_TOLERANCE = 1e-3  # curves need only be good enough to be recognised


@dataclass(frozen=True)
class Formula:
    """`expressions` has one SymPy expression in x0, x1, ... for each output. `errors` has their RMS errors on held-out
    rows, relative to each output's standard deviation, and `error` is the largest."""

    expressions: list[Any]
    errors: list[float]

    @property
    def error(self) -> float:
        return max(self.errors)

    def __str__(self) -> str:
        pairs = enumerate(zip(self.expressions, self.errors, strict=True))
        return "\n".join(f"y{k} = {expression}  (held-out error {error:.1e})" for k, (expression, error) in pairs)


class NoFormulaError(ValueError):
    """No formula fits some output. `closest` is the `Formula` with the least errors that was found."""

    closest: Formula


@torch.inference_mode(False)
def formula(
    model: PUKAN,
    x: Any,
    y: Any,
    *,
    functions: Sequence[Callable[[Any], Any]] = (),
    tolerance: float = 1e-6,
    validation: float | tuple[Any, Any] = 0.1,
    progress: bool = True,
) -> Formula:
    """Prune a copy of a trained network, recognise its edges as functions, and fit their constants together.

    A formula fits if its held-out error is within `tolerance`, or if all that it misses is noise. If none does, this
    raises `NoFormulaError`.

    Args:
        model: the trained `PUKAN`. It is left unchanged.
        x, y: the data, as for `fit`.
        functions: more functions for the library. Each maps a SymPy expression to another, as `sympy.cosh` does.
        tolerance: the RMS error that is accepted, relative to each output's standard deviation.
        validation, progress: as for `prune`.
    """
    from .symbolic import curves, search

    training, held_out = checked_split("formula", model, x, y, validation, tolerance)
    library, found = curves.library(functions), []
    with tqdm(unit=" refits", disable=not progress) as bar:
        for output in range(training.y.shape[1]):
            own, unseen = (Table(table.x, table.y[:, output : output + 1]) for table in (training, held_out))
            small = pruned(one_output(model, output), own, unseen, _PRUNING_TOLERANCE, bar)
            found.append(search.search(small, own, unseen, library, tolerance, bar))
    result = Formula([own.expression for own in found], [own.error for own in found])
    if failures := [f"{own.error:.1e} for output {output}" for output, own in enumerate(found) if not own.fits]:
        error = NoFormulaError(
            f"No formula fits: the closest has a held-out error of {', '.join(failures)}, which is above the tolerance "
            f"of {tolerance:g} and is not just noise. Add to `functions` or raise `tolerance`; or see this "
            "exception's `closest`."
        )
        error.closest = result
        raise error
    return result
