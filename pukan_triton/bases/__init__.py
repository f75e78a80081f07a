"""The bases, one file for each family. docs/architecture.md has the recipe for adding one."""

from .basis import Basis
from .cubic import CUBIC
from .gaussian import GAUSSIAN
from .knotted import KNOTTED, Knotted
from .matern import MATERN12, MATERN32, MATERN52
from .sech2 import SECH2

__all__ = ["BASES", "BY_SLOT", "KNOTTED", "Basis", "Knotted"]

BASES: dict[str, Basis] = {basis.name: basis for basis in (GAUSSIAN, MATERN12, MATERN32, MATERN52, CUBIC, SECH2)}
BY_SLOT = {basis.slot: basis for basis in BASES.values()}
if len(BY_SLOT) != len(BASES):
    raise ImportError("two bases share a slot, so checkpoints could not tell them apart")
