"""The examples in the manual."""

import re
import textwrap

from processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTEGRATIONS = ROOT / "docs/integrations.md"


def examples(text):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


def commands(text):
    """The indented lines that run `miconv`."""
    return re.findall(r"^    ((?:.*\| )?miconv .*|MICONV_\w+=.*)", text, re.MULTILINE)
