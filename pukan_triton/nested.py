"""Walking an op's arguments or results. torch's pytree takes a slice for a leaf, and is several times slower."""

from collections.abc import Callable
from typing import Any

_BRANCHES = (tuple, list, dict, slice)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    branches = [mapped(function, branch) for branch in tree]
    if isinstance(tree, list):
        return branches
    return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    """Those of that kind, in order."""
    if not isinstance(tree, _BRANCHES):
        return [tree] if isinstance(tree, kind) else []
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch, kind)]
