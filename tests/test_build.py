"""Whatever happens to a build, the next call ends in a working library or in one clear error."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch
from processes import ROOT, python

from torch_miconv import extension, toolchain
from torch_miconv.device import Device

FORK = multiprocessing.get_context("fork")
UNIT = extension.Unit("tiny", "tiny.cpp", (), Device("cpu"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A tiny source, an empty cache, and a compiler that counts its runs and can be made to stall."""
    (tmp_path / "answer.h").write_text("#define ANSWER 42\n")
    (tmp_path / "tiny.cpp").write_text('#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n')
    compiler = tmp_path / "g++"
    compiler.write_text(f"""#!/bin/sh
case "$*" in *tiny.cpp*)
  echo run >> '{tmp_path}/runs'
  if [ -e '{tmp_path}/stall' ]; then sleep 3; exit 1; fi
esac
exec '{toolchain.host_compiler()}' "$@"
""")
    compiler.chmod(0o755)
    monkeypatch.setattr(extension, "CSRC", tmp_path)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MICONV_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path


def build_and_call():
    extension.build([UNIT])
    assert ctypes.CDLL(str(extension.built(UNIT))).answer() == 42


def build_in_own_group():
    os.setsid()
    build_and_call()


def test_eight_processes_recover_from_a_killed_build_and_compile_once(folder, monkeypatch):
    (folder / "stall").touch()
    victim = FORK.Process(target=build_in_own_group)
    victim.start()
    while victim.is_alive() and not (folder / "runs").exists():
        time.sleep(0.01)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.join()
    (folder / "stall").unlink()
    assert not extension.built(UNIT)

    processes = [FORK.Process(target=build_and_call) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert (folder / "runs").read_text().count("run") == 2
    assert not list(extension.kernel_folder().glob("*.build-*"))

    with monkeypatch.context() as upgrade:
        upgrade.setattr(torch, "__version__", "99.0.0")
        assert not extension.built(UNIT)
        build_and_call()
    assert extension.built(UNIT)
    (folder / "answer.h").write_text("#define ANSWER 43\n")
    assert not extension.built(UNIT)


def test_missing_compilers_say_what_to_install(folder, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(folder))
    with pytest.raises(toolchain.BuildError, match="Install the CUDA toolkit"):
        extension.build([UNIT._replace(device=Device("cuda", "nvidia", "sm_90"))])
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(toolchain.BuildError, match=r"apt install g\+\+"):
        extension.build([UNIT])


def test_unwritable_cache_names_the_variable(folder, monkeypatch):
    monkeypatch.setenv("MICONV_CACHE_DIR", str(folder / "tiny.cpp"))
    with pytest.raises(toolchain.BuildError, match="MICONV_CACHE_DIR"):
        extension.build([UNIT])


def test_ahead_of_time_install_runs_with_no_compiler(tmp_path):
    source, site, cache = tmp_path / "source", tmp_path / "site", tmp_path / "cache"
    shutil.copytree(ROOT / "torch_miconv", source / "torch_miconv")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    cpu_only = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": "", "PYTORCH_ROCM_ARCH": ""}
    python(
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "--target",
        site,
        source,
        **cpu_only,
    )
    script = """
import sys, torch
before = set(sys.modules)
import torch_miconv as mc
assert not torch.cuda.is_initialized() and not {"torch._dynamo", "triton"} & (set(sys.modules) - before)
block = mc.FusedConv(mc.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), "relu")
block(torch.randn(2, 8, 6, 6)).sum().backward()
print(mc.__file__)
"""
    assert str(site) in python("-c", script, cwd=site, CXX="no-such-compiler", MICONV_CACHE_DIR=str(cache))
    assert not cache.exists()
