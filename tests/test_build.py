"""Whatever happens to a build, the next call ends in a working library or in one clear error."""

import ctypes
import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest
import torch
from processes import ROOT, python

from torch_miconv.native import extension, library_file, toolchain
from torch_miconv.problem.architectures import ARCHITECTURES, gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.solvers.registry import units_for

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
  if [ -e '{tmp_path}/complaint' ]; then cat '{tmp_path}/complaint' >&2; exit 1; fi
esac
exec '{toolchain.host_compiler()}' "$@"
""")
    compiler.chmod(0o755)
    monkeypatch.setattr(extension, "CSRC", tmp_path)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MICONV_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def runs(folder):
    return (folder / "runs").read_text().count("run")


@pytest.fixture
def quickly(folder, monkeypatch):
    """Calls the compiler without cpp_extension, whose import takes seconds."""
    (folder / "native").mkdir()
    (folder / "native" / "_compile.py").write_text("""import os, sys
name, source, include, folder = sys.argv[1:5]
os.execv(os.environ["CXX"], ["c++", "-shared", "-fPIC", source, "-o", f"{folder}/{name}.so", *sys.argv[5:]])
""")
    monkeypatch.setattr(extension, "PACKAGE", folder)
    monkeypatch.setattr(extension, "PREBUILT", folder / "prebuilt")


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
    assert runs(folder) == 2
    assert not list(extension.kernel_folder().glob("*.build-*"))

    with monkeypatch.context() as upgrade:
        for_python = UNIT._replace(device=None)
        names = extension.built(UNIT), extension._own_library(for_python)
        upgrade.setattr(torch, "__version__", "99.0.0")
        upgrade.setitem(sysconfig.get_config_vars(), "SOABI", "cpython-399")
        assert extension.built(UNIT) == names[0]
        assert extension._own_library(for_python) != names[1]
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


DAMAGES = {
    "truncated": lambda content: content[: len(content) // 2],
    "a byte short": lambda content: content[:-1],
    "empty": lambda content: b"",
    "garbage": lambda content: content[::-1],
    "zero-filled": lambda content: bytes(len(content)),
    "holed": lambda content: content[:4096] + bytes(4096) + content[8192:],
}


@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_library_is_rebuilt_or_named(folder, quickly, monkeypatch, damage, prebuilt):
    extension.build([UNIT])
    library = extension.built(UNIT)
    if prebuilt:
        extension.PREBUILT.mkdir()
        library = library.rename(extension.PREBUILT / library.name)
    library.write_bytes(DAMAGES[damage](library.read_bytes()))
    with monkeypatch.context() as bare:
        bare.setenv("CXX", "no-such-compiler")
        with pytest.raises(toolchain.BuildError, match=rf"{library.name} is damaged.*Install g\+\+"):
            extension.build([UNIT])
    build_and_call()
    assert runs(folder) == 2


def test_damaged_binding_is_not_loaded(tmp_path, monkeypatch):
    whole = Path(extension.libraries([extension.BINDING])[0])
    monkeypatch.setattr(extension, "PREBUILT", tmp_path / "none")
    monkeypatch.setenv("MICONV_CACHE_DIR", str(tmp_path))
    extension.kernel_folder().mkdir()
    copy = Path(shutil.copy(whole, extension.kernel_folder()))
    assert extension.built(extension.BINDING) == copy
    os.truncate(copy, copy.stat().st_size // 2)
    assert not extension.built(extension.BINDING)


def test_hosts_that_share_a_cache_use_their_own_compilers(folder, quickly, monkeypatch):
    extension.build([UNIT])
    first, compiler = extension.built(UNIT), os.environ["CXX"]
    newer = f"""[ "$1" = --version ] && echo 'g++ (GCC) 99.1.0' || exec '{compiler}' "$@" """
    monkeypatch.setenv("CXX", script(folder / "newer", newer))
    assert not extension.built(UNIT)
    build_and_call()
    second = extension.built(UNIT)
    monkeypatch.setenv("CXX", script(folder / "same", f"""exec '{compiler}' "$@" """))
    assert extension.built(UNIT) == first != second
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert extension.built(UNIT) in (first, second)

    monkeypatch.setenv("CXX", compiler)
    extension.PREBUILT.mkdir()
    assert second.rename(extension.PREBUILT / second.name) == extension.built(UNIT)


def test_library_for_another_runtime_is_passed_over(folder, quickly, monkeypatch):
    extension.build([UNIT])
    own = extension.built(UNIT)
    foreign = own.with_name(f"{own.name.rpartition('-')[0]}-0.so")
    (folder / "draft").write_bytes(own.read_bytes().replace(b"\x7fELF", b"\x7fELG", 1))
    library_file.publish(folder / "draft", foreign)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert extension.built(UNIT) == own
    own.unlink()
    with pytest.raises(toolchain.BuildError, match="does not load here"):
        extension.build([UNIT])


def failing_with(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize(
    "step", ["os.mkdir", "fcntl.flock", "pathlib.Path.write_text", "compiler", "os.fsync", "os.replace"]
)
def test_full_disk_is_named_at_every_step(folder, quickly, monkeypatch, step, code):
    with monkeypatch.context() as full:
        if step == "compiler":
            (folder / "complaint").write_text(f"ld: final link failed: {os.strerror(code)}")
        else:
            full.setattr(step, failing_with(code))
        with pytest.raises(
            toolchain.BuildError, match=f"(?s)disk space.*MICONV_CACHE_DIR.*{os.strerror(code)}"
        ):
            extension.build([UNIT])
    assert not extension.built(UNIT)
    (folder / "complaint").unlink(missing_ok=True)
    build_and_call()


@pytest.mark.parametrize(("free_bytes", "cause"), [(4096, "disk space"), (2**40, "compiling tiny failed")])
def test_compiler_that_gives_no_reason(folder, quickly, monkeypatch, free_bytes, cause):
    usage = shutil.disk_usage(folder)._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    (folder / "complaint").write_text("Bus error")
    with pytest.raises(toolchain.BuildError, match=f"(?s){cause}.*Bus error"):
        extension.build([UNIT])


def test_file_system_without_locks_names_the_variable(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOLCK))
    with pytest.raises(toolchain.BuildError, match=r"cannot lock.*MICONV_CACHE_DIR"):
        extension.build([UNIT])


def toolkit(folder, release):
    banner = f"Cuda compilation tools, release {release}, V{release}.1"
    script(folder / release / "bin/nvcc", f"echo '{banner}'")
    return str(folder / release)


def test_old_nvcc_is_refused_before_anything_compiles(folder, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", toolkit(folder, "12.4"))
    with pytest.raises(toolchain.BuildError, match=r"nvcc 12\.5 or later for sm_90.* is 12\.4"):
        extension.build([UNIT._replace(device=gpu_named("sm_90"))])
    assert not extension.kernel_folder().exists()
    identities = {toolchain.identity(gpu_named("sm_80"))}
    for release in ("12.5", "12.10", "13.0"):
        monkeypatch.setenv("CUDA_HOME", toolkit(folder, release))
        identities.add(toolchain.identity(gpu_named("sm_90")))
    assert len(identities - {None}) == 4


@pytest.mark.parametrize(("vendor", "kit", "name"), [("nvidia", "CUDA", "nvcc"), ("amd", "ROCM", "hipcc")])
def test_toolkit_is_found_by_pytorchs_variables(tmp_path, monkeypatch, vendor, kit, name):
    monkeypatch.setenv(f"{kit}_HOME", "")
    for variable in (f"{kit}_PATH", f"{kit}_HOME"):
        compiler = script(tmp_path / variable / "bin" / name, "")
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert toolchain.gpu_compiler(vendor) == compiler


def test_nvcc_from_pip_comes_after_the_variables_and_before_the_path(tmp_path, monkeypatch, request):
    from_pip = script(tmp_path / "site/nvidia/cu13/bin/nvcc", "")
    (record := tmp_path / "site/nvidia_cuda_nvcc-13.0.88.dist-info/RECORD").parent.mkdir()
    record.write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(Path(script(tmp_path / "bin/nvcc", "")).parent), prepend=os.pathsep)
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(variable, "")
    toolchain._toolkit_from_pip.cache_clear()
    request.addfinalizer(toolchain._toolkit_from_pip.cache_clear)
    assert toolchain.gpu_compiler("nvidia") == from_pip
    assert toolchain.build_environment(gpu_named("sm_80"))["CUDA_HOME"] == str(tmp_path / "site/nvidia/cu13")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.gpu_compiler("nvidia") == str(tmp_path / "bin/nvcc")


@pytest.mark.skipif(not (toolchain.gpu_compiler("nvidia") and torch.version.cuda), reason="needs nvcc")
def test_shipped_gpu_library_needs_no_pytorch_and_no_toolkit(folder, monkeypatch):
    """The source throws what only a recent C++ runtime has, of which PyTorch's libraries offer a copy."""
    (folder / "tiny.cu").write_text("""#include <vector>
extern "C" __attribute__((visibility("default"))) int answer(long count) {
  int* version = std::allocator<int>().allocate(count);
  return cudaRuntimeGetVersion(version), *version;
}
""")
    monkeypatch.setattr(extension, "PREBUILT", folder / "prebuilt")
    extension.ship([extension.Unit.of("tiny.cu", gpu_named("sm_80"))], extension.PREBUILT)
    shutil.rmtree(extension.cache_dir())
    monkeypatch.setenv("CUDA_HOME", str(folder))
    library = extension.built(extension.Unit.of("tiny.cu", gpu_named("sm_89")))
    assert library.parent == extension.PREBUILT
    assert not extension.built(extension.Unit.of("tiny.cu", gpu_named("sm_120")))
    program = (
        "import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).answer(1); print(open('/proc/self/maps').read())"
    )
    mapped = subprocess.check_output([sys.executable, "-c", program, library], env={}, text=True)
    assert f"{extension.PREBUILT}/libcudart.so" in mapped
    assert "libc10" not in mapped


def test_all_targets_cover_every_library_of_each_card():
    shipped = {unit[:3] for device in toolchain.targets_named(["all"]) for unit in units_for(device)}
    on_arm, too_old = ("sm_87", "sm_110"), "sm_75"
    cards = [
        gpu_named(name, 80) for name in ARCHITECTURES if "sm_" in name and name not in (*on_arm, too_old)
    ]
    processors = [Device("cpu", "", os.uname().machine, 8, isa) for isa in ("avx2", "avx512")]
    for device in (*cards, *processors):
        assert [unit.name for unit in units_for(device) if (unit.elder() or unit)[:3] not in shipped] == []
    with pytest.raises(ValueError, match=r"'8\.6'.*sm_80"):
        toolchain.targets_named(["avx2", "8.6"])


def test_rocm_build_targets_one_card(tmp_path, monkeypatch):
    script(tmp_path / "bin/hipcc", "")
    monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx908;gfx90a;gfx942;gfx1100")
    assert toolchain.build_environment(gpu_named("gfx90a"))["PYTORCH_ROCM_ARCH"] == "gfx90a"


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.0;9.0a 12.0+PTX", "sm_80 sm_90 sm_120"),
        ("Hopper;9.0", "sm_90"),
        ("Turing Ampere;Ampere+Tegra,Ada+PTX", "sm_75 sm_80 sm_86 sm_87 sm_89"),
        ("Blackwell;Blackwell+Tegra", "sm_100 sm_103 sm_120 sm_121 sm_110"),
        ("native", ""),
        ("gfx90a:xnack+;gfx90a:sramecc+:xnack-;gfx1100", "gfx90a gfx1100"),
    ],
)
def test_architecture_lists(monkeypatch, listed, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    variable = "PYTORCH_ROCM_ARCH" if torch.version.hip else "TORCH_CUDA_ARCH_LIST"
    monkeypatch.setenv(variable, listed)
    assert [card.architecture for card in toolchain.build_targets()[1:]] == expected.split()
    monkeypatch.setenv(variable, f"{listed};Hoper")
    with pytest.raises(ValueError, match=f"'Hoper' in {variable}"):
        toolchain.build_targets()


def test_wheel_runs_with_no_compiler(tmp_path):
    source, site, cache = tmp_path / "source", tmp_path / "site", tmp_path / "cache"
    shutil.copytree(ROOT / "torch_miconv", source / "torch_miconv")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    isa = Device.of(torch.device("cpu")).isa
    options = f"-C--build-option=--targets={isa} --without=float64"
    python(
        "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", options, source, cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("torch_miconv-*-py3-none-linux_*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "float64" in name]
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    program = """
import sys, torch
before = set(sys.modules)
import torch_miconv as mc
assert not torch.cuda.is_initialized() and not {"torch._dynamo", "triton"} & (set(sys.modules) - before)
block = mc.FusedConv(mc.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), "relu")
block(torch.randn(2, 8, 6, 6)).sum().backward()
print(mc.__file__)
"""
    assert str(site) in python("-c", program, cwd=site, PATH="", CXX="c++", MICONV_CACHE_DIR=str(cache))
    assert not cache.exists()
