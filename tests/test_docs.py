"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from manual import INTEGRATIONS, PAGES, commands, examples
from processes import ROOT, python

COMMANDS = [line for page in PAGES for line in commands(page.read_text(encoding="utf-8"))]


def test_examples_run(tmp_path, empty_database):
    """A page's examples share their names. Some change global settings, hence the process of their own."""
    lines = []
    for page in PAGES:
        source = "".join(examples(page.read_text(encoding="utf-8")))
        if source and page != INTEGRATIONS:  # which has tests of its own
            lines.append(f"exec(compile({source!r}, {page.name!r}, 'exec'), {{'torch': torch, 'mc': mc}})")
    assert len(lines) > 5
    script = tmp_path / "examples.py"
    script.write_text("\n".join(["import torch, torch_miconv as mc", *lines]), encoding="utf-8")
    python(script, cwd=tmp_path, PYTHONPATH=str(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_commands_run(command, tmp_path, empty_database):
    """In a shell, among the files that they name."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    Image.fromarray(load_sample_image("flower.jpg")).save(tmp_path / "photo.jpg")
    (tmp_path / "job.log").write_text("MIOpenDriver conv -n 1 -c 4 -H 8 -W 8 -k 4 -y 3 -x 3\n")
    (tmp_path / "train.py").write_text(
        "import torch, torch_miconv as mc; mc.Conv2d(2, 2, 3)(torch.ones(2, 4, 4))"
    )
    (tmp_path / "my_project").mkdir()
    source = "".join(examples((ROOT / "docs/cli.md").read_text(encoding="utf-8")))
    (tmp_path / "my_project/models.py").write_text(f"import torch\n{source}")
    script = f"""python() {{ {shlex.quote(sys.executable)} "$@"; }}
        miconv() {{ python -P -m torch_miconv "$@"; }}
        {command}"""
    variables = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    if "--pretrained" in command and "cannot load" in done.stderr:
        pytest.skip("cannot download the weights")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout or "miconv conv" in (tmp_path / "job.log").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
