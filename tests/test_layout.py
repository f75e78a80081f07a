"""The package's layers, and the places to which bases and back ends are confined."""

import ast
import dataclasses
import graphlib
import importlib.util
import re

import pytest
import torch

from pukan_triton import back_ends
from pukan_triton.back_ends.protocol import PLAIN, Backend, Halves
from pukan_triton.bases import BASES, BY_SLOT, Basis
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid

from .processes import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "pukan_triton").rglob("*.py")
}


def nodes(name, kind):
    return [node for node in ast.walk(ast.parse(MODULES[name].read_text())) if isinstance(node, kind)]


def imported_by(name):
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in nodes(name, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source for alias in node.names)


def test_no_import_cycle():
    order = list(graphlib.TopologicalSorter({name: set(imported_by(name)) for name in MODULES}).static_order())
    assert order.index("pukan_triton.back_ends.protocol") < order.index("pukan_triton.layer")


def test_no_basis_or_back_end_is_tested_by_name_outside_its_folder():
    names = re.compile("|".join(f"'{name}'" for name in (*BASES, "matern", "triton", "native", "reference")))
    outside = [name for name in MODULES if not name.startswith("pukan_triton.bases")]
    comparisons = [ast.unparse(node) for name in outside for node in nodes(name, ast.Compare)]
    assert comparisons and not [text for text in comparisons if names.search(text)]


def test_every_back_end_has_the_whole_protocol(backend):
    declared = {name for name in (*vars(Backend), *vars(Halves), *Backend.__annotations__) if name[0] != "_"}
    assert len(declared) == 8 and declared <= set(dir(back_ends.load(backend)))


@pytest.mark.parametrize(("backend", "words"), [("native", "csrc/profiles.h"), ("triton", "triton/profiles.py")])
def test_a_basis_with_a_missing_piece_is_an_error(backend, words, device, monkeypatch):
    with pytest.raises(TypeError, match="abstract"):
        type("Empty", (Basis,), {})("empty", 31, 1.0)
    unfinished = type("Unfinished", (type(BASES["gaussian"]),), {"family": "unfinished"})
    basis = unfinished(**{**dataclasses.asdict(BASES["gaussian"]), "name": "unfinished", "slot": 31})
    monkeypatch.setitem(BASES, basis.name, basis), monkeypatch.setitem(BY_SLOT, basis.slot, basis)
    x, weight = torch.rand(2, 1, device=device), torch.rand(1, 1, 3, device=device)
    with pytest.raises(NotImplementedError, match=words):
        back_ends.load(backend).forward(x, weight, None, table_of(Grid.create(1, 3, basis.name), 1, x), PLAIN)
