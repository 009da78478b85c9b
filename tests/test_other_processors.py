"""The CPU kernels of processors that may be absent: AMX and AVX-512 through a stand-in, and Arm emulated."""

import platform
import shutil
import subprocess

import emulator
import pytest
import torch
from forcing import Trials, make_problem
from geometries import FEW_COLUMNS, FEW_PIXELS, PATCHES, RAGGED_DEPTHWISE, TOOM_COOK
from merged_layers import all_tensors, case, recordings, worst_error
from solver_checks import LAST, check_shapes

from torch_miconv.native import extension
from torch_miconv.native.program import Program
from torch_miconv.problem import Direction
from torch_miconv.problem import device as devices
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import DENSE, EDGES, GROUPED, POINTWISE, STEM, conv
from torch_miconv.selection import merging
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import Options, check_environment
from torch_miconv.solvers.merged.cpu_inverted import BandConfig
from torch_miconv.solvers.registry import solvers_for, units_for

AVX512 = Device("cpu", "", "x86_64", 2, "avx512")
AMX = AVX512._replace(bf16_dot=True, amx=True)
ARM = Device("cpu", "", "aarch64", 2, "portable")
SOLVERS = solvers_for(AMX)


@pytest.fixture
def stand_in(monkeypatch):
    def plain(unit):
        if not unit.device or unit.device.isa != "avx512":
            return unit
        flags = (*(flag for flag in unit.flags if not flag.startswith("-m")), "-DMICONV_STAND_IN", "-O1")
        return unit._replace(name=f"{unit.name}_stand_in", flags=flags)

    libraries = extension.libraries
    monkeypatch.setattr(extension, "libraries", lambda units: libraries([plain(unit) for unit in units]))


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not (shutil.which(emulator.COMPILER) and shutil.which(emulator.QEMU)):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    machine = emulator.Emulator(tmp_path_factory.mktemp("aarch64"))
    with machine.process:
        yield machine


def check(name, device, direction, precision, shapes):
    trials = Trials()
    check_shapes(trials, SOLVERS[name], device, direction, precision, shapes)
    trials.verdict()


@pytest.mark.parametrize(
    "direction",
    [way if way is Direction.FORWARD else pytest.param(way, marks=pytest.mark.slow) for way in Direction],
)
def test_amx_through_the_stand_in(stand_in, direction):
    several_chunks = conv(1, 300, 70, (5, 6), 3, padding=1)
    shapes = [*POINTWISE[1::3], *DENSE[:-1], *GROUPED[7:], *STEM[7:], several_chunks]
    check("amx", AMX, direction, "bfloat16", shapes)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_amx_assembles():
    for library in extension.libraries(list(SOLVERS["amx"].units(AMX))):
        assert "tdpbf16ps" in subprocess.check_output(["objdump", "-d", library], text=True)


@pytest.mark.parametrize(
    ("setting", "granted", "used"),
    [("", True, True), ("0", True, False), ("", False, False), ("1", True, True)],
)
def test_amx_needs_the_permission_and_can_be_switched_off(setting, granted, used, monkeypatch):
    requests = []
    monkeypatch.setattr(devices, "cpu_isa", lambda: "avx512")
    monkeypatch.setattr(devices, "has_bf16_dot", lambda: True)
    monkeypatch.setattr(devices, "request_amx", lambda: requests.append(1) or granted)
    monkeypatch.setenv("MICONV_CPU_AMX", setting)
    cpu = Device.of(torch.device("cpu"))
    assert bool(requests) == (setting != "0")
    assert any(unit.source == "cpu/amx.cpp" for unit in units_for(cpu)) == used
    for direction in Direction:
        for geometry in (conv(16, 256, 512, (14, 14), 1), conv(16, 128, 128, (28, 28), 3, padding=1)):
            problem = make_problem(direction, geometry, "bfloat16", cpu, LAST)
            assert (offers(problem, Options())[0].solver.name == "amx") == used


def test_a_bad_amx_setting_is_named(monkeypatch):
    monkeypatch.setenv("MICONV_CPU_AMX", "yes")
    with pytest.raises(ValueError, match="MICONV_CPU_AMX='yes': valid are 0 and 1"):
        check_environment()


@pytest.mark.slow
@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(("name", "shapes"), [("winograd", TOOM_COOK), ("planar", FEW_COLUMNS + STEM)])
def test_the_tile_sizes_of_avx512(stand_in, name, shapes, direction):
    check(name, AVX512, direction, "float32", shapes)


@pytest.mark.slow
def test_patches_with_the_sizes_of_avx512(stand_in):
    check("overlap_add", AVX512, Direction.BACKWARD_DATA, "float32", PATCHES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "direction"),
    [
        (name, precision, direction)
        for name in ("igemm", "winograd", "depthwise", "grouped", "planar", "pointwise")
        for precision in ("float32", "bfloat16", "float16")[: 3 if name == "igemm" else 1]
        for direction in Direction
    ]
    + [("overlap_add", "float32", Direction.BACKWARD_DATA)],
)
def test_arm_under_emulation(arm, name, precision, direction, monkeypatch):
    monkeypatch.setattr(Program, "load", lambda program, label: arm.load(program, label))
    own = {
        "winograd": TOOM_COOK,
        "planar": FEW_COLUMNS,
        "pointwise": FEW_PIXELS,
        "depthwise": RAGGED_DEPTHWISE,
        "overlap_add": PATCHES,
    }
    shapes = EDGES + own.get(name, [])
    check(name, ARM, direction, precision, shapes[:: 1 if precision == "float32" else 4])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "strided", "plain_5", "strided_5"])
def test_a_whole_block_with_the_sizes_of_avx512(name, request):
    model, x = case(name, torch.float32, "cpu")
    [(given, launches, results)] = recordings(model, x, card=Device.of(x.device))
    tensors, mergers = all_tensors(given, launches), list(merging.mergers(launches, results))
    request.getfixturevalue("stand_in")
    errors = [
        worst_error(merger._replace(device=AVX512), BandConfig(rows, by_rows), tensors)
        for merger in mergers
        for rows in (2, 100)
        for by_rows in (True, False)
    ]
    assert len(errors) == 8
    assert all(error <= 16 for error in errors), errors
