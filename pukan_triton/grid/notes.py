"""What one process remembers between a layer's calls while it looks after the domain.

Notes are found by the layer's evidence buffer, which compiled code has too. Unlike that buffer, they are neither
broadcast nor copied, and a layer that loses them only takes a step longer to notice something.
"""

import collections
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .evidence import Evidence

_KEPT_CALLS, _KEPT_ROWS = 16, 1024  # of inputs that are put aside


def _no_inputs() -> collections.deque[Tensor]:
    return collections.deque(maxlen=_KEPT_CALLS)


@dataclass
class Notes:
    pause: float = 0  # the calls that compiled code may still let pass
    after_trials: Evidence | None = None  # what the calls showed, but for the first few
    # For spot checks: where each input's edges become flat, and the recent share of rows beyond that.
    limits: Tensor | None = None
    outside: np.ndarray | float = 0.0
    # Calls in eval mode, and the state of the weight that they met.
    undecided: collections.deque[Tensor] = field(default_factory=_no_inputs)
    weight_state: tuple[int, list[float]] | None = None
    # With no domain yet: the calls without gradients, and how often the weight was seen to have changed.
    calls_without_gradients: int = 0
    weight_changes: int = 0
    # Under DDP: whether every rank is sure to make the next call, and the calls that wait for the ranks to meet.
    all_will_call: bool = False
    deferred: collections.deque[Tensor] = field(default_factory=_no_inputs)
    learned: bool = False

    def training_rows(self, x: Tensor, weight_in_eval: Tensor | None) -> Tensor | None:
        """The inputs that are now known to be training data. A call in eval mode may be a prediction, so it counts
        only at a later one, if the weight has changed in between."""
        if weight_in_eval is None:
            self.undecided.clear()
            return x
        rows = None
        if self.sees_change(weight_in_eval) and self.undecided:
            rows = torch.cat(list(self.undecided))
            self.undecided.clear()
        self.undecided.append(some_rows(x))
        return rows

    def sees_change(self, weight: Tensor) -> bool:
        """Since it was last asked. The version shows even a step of zero, and the norms one through `.data`."""
        before, version = self.weight_state, 0 if weight.is_inference() else weight._version
        self.weight_state = version, weight.flatten(1).norm(dim=1).tolist()
        return before is not None and before != self.weight_state


def some_rows(x: Tensor) -> Tensor:
    """A copy of a bounded number of rows, spread over x."""
    rows = x.detach().reshape(-1, x.shape[-1])
    if len(rows) <= _KEPT_ROWS:
        return rows.clone()
    return rows[torch.arange(_KEPT_ROWS, device=x.device) * (len(rows) - 1) // (_KEPT_ROWS - 1)]


_notes: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Notes]]" = weakref.WeakKeyDictionary()


def notes_for(evidence: Tensor) -> Notes:
    if (storage := evidence.untyped_storage()) not in _notes:
        _notes[storage] = collections.defaultdict(Notes)
    return _notes[storage][int(evidence.storage_offset())]  # the members of a stacked ensemble share a storage
