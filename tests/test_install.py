"""The package as a user gets it: installed elsewhere, with no compiled kernel yet."""

import shutil
import subprocess
import sysconfig
import venv

import pytest
from processes import ROOT, python

MODEL = """
import sys, torch, torch_miconv
from diffusers import AutoencoderKL

assert torch_miconv.__file__.startswith(sys.prefix)

def build():
    return AutoencoderKL(block_out_channels=[32]).to(DEVICE).decode, torch.randn(1, 4, 16, 16, device=DEVICE)

if __name__ == "__main__":
    print(torch_miconv.compare(*build()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_compare_runs_on_a_vae(source, device, tmp_path, monkeypatch):
    """It installs the last commit. The new environment borrows this one's torch and diffusers."""
    pytest.importorskip("diffusers")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("MICONV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    venv.create(home := tmp_path / "environment", symlinks=True)
    run("git", "clone", "-q", ROOT, clone := tmp_path / "clone")
    package, alone = f"git+{clone.as_uri()}", ("-q", "--no-deps")
    if source == "wheel":
        python("-m", "pip", "wheel", *alone, clone, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", "-m", "pip", "install", *alone, "--ignore-installed", package)
    shutil.rmtree(clone)
    (tmp_path / "vae.py").write_text(f"DEVICE = {device!r}{MODEL}")
    for command in ((home / "bin/python", "vae.py"), (home / "bin/miconv", "compare", "vae:build")):
        output = run(*command)
        assert "The outputs agree" in output and "No convolution ran" not in output
    assert list((tmp_path / "cache/kernels").glob("*.so"))
