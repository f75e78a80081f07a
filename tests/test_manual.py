"""The programs in the README and the manual. `make wheel` runs them on an installed package, outside the checkout."""

import re

import pytest

from .processes import ROOT, run_python

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
RUN_EACH = "import runpy, sys; [runpy.run_path(path, run_name='__main__') for path in sys.argv[1:]]"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_programs_run(page, tmp_path):
    """A block that starts with an import has to work by itself. Any other goes on from the one before."""
    programs = []
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if block.startswith(("import ", "from ")):
            programs.append(tmp_path / f"program_{len(programs)}.py")
        with programs[-1].open("a") as program:
            program.write(block)
    run_python("-c", RUN_EACH, *programs, cwd=tmp_path, MPLBACKEND="agg")
