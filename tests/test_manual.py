"""The programs in the README and the manual. `make wheel` runs them on an installed package, outside the checkout."""

import re

import pytest

from .processes import ROOT, run_python

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_programs_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    run_python("-c", "\n".join(blocks), cwd=tmp_path, MPLBACKEND="agg")
