"""Walking an op's arguments or results. torch's pytree takes a slice for a leaf, and is several times slower."""

from collections.abc import Callable
from typing import Any

_SEQUENCES = (tuple, list)
_BRANCHES = (*_SEQUENCES, dict, slice)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, _SEQUENCES):
        branches = [mapped(function, x) if isinstance(x, _BRANCHES) else function(x) for x in tree]
        if type(tree) is tuple:
            return tuple(branches)
        return branches if isinstance(tree, list) else getattr(tree, "_make", tuple)(branches)
    if isinstance(tree, dict):
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    """Those of that kind, in order."""
    if not isinstance(tree, _BRANCHES):
        return [tree] if isinstance(tree, kind) else []
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, _BRANCHES):
            found += leaves(branch, kind)
        elif isinstance(branch, kind):
            found.append(branch)
    return found
