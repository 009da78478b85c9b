"""The manual's examples run, and its links lead somewhere."""

import re
import textwrap

import pytest
from processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_examples_run(tmp_path, empty_database):
    """A page's examples share their names. Some change global settings, hence the process of their own."""
    lines = []
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        if source := "".join(map(textwrap.dedent, blocks)):
            lines.append(f"exec(compile({source!r}, {page.name!r}, 'exec'), {{'torch': torch, 'mc': mc}})")
    assert len(lines) > 5
    script = tmp_path / "examples.py"
    script.write_text("\n".join(["import torch, torch_miconv as mc", *lines]), encoding="utf-8")
    python(script, cwd=tmp_path, PYTHONPATH=str(ROOT))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
