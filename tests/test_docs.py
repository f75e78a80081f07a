"""Docstrings and links. The docs' programs run in `test_manual.py`."""

import inspect
import re

import pytest
from torch import nn

import pukan_triton
from pukan_triton import sklearn

from .processes import ROOT

PUBLIC = {name: getattr(package, name) for package in (pukan_triton, sklearn) for name in package.__all__}


def arguments_missing_from(text, function):
    names = [] if isinstance(function, property) else inspect.signature(function).parameters
    return [name for name in names if name != "self" and not re.search(rf"\b{name}\b", text)]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments(name):
    public = PUBLIC[name]
    assert public.__doc__
    if not (inspect.isclass(public) and issubclass(public, Exception)):
        described = re.findall(r"^ {4}([\w, ]+):", inspect.getdoc(public).partition("Args:")[2], re.MULTILINE)
        assert not arguments_missing_from(" ".join(described), public)


@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if inspect.isclass(public)])
def test_public_methods_mention_their_arguments(name):
    ours = [kind for kind in PUBLIC[name].__mro__ if kind.__module__.startswith("pukan_triton")]
    for key, member in [item for kind in ours for item in vars(kind).items()]:
        if key[0] != "_" and not hasattr(nn.Module, key) and (inspect.isfunction(member) or type(member) is property):
            assert member.__doc__ and not arguments_missing_from(member.__doc__, member), key


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
