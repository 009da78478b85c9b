"""The model benchmark, and the tables made from its figures."""

import json

import pytest
from processes import ROOT, python

SMALL_SAMPLES = {
    "image_vae": (16, 4, 4),
    "video_vae": (16, 2, 2, 2),
    "diffusion_unet": (3, 8, 8),
    "nnunet": (1, 32, 32, 64),
    "yolo": (3, 64, 64),
    "upscaler": (3, 8, 8),
    "vocoder": (4, 80),
    "codec": (1024, 2),
}


def test_the_model_benchmark_checks_and_times_each_route():
    arguments = "timm/test_resnet --device cpu --batch 4 --size 32 --train --routes fused --profile"
    lines = python("benchmarks/models.py", *arguments.split()).splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["route", "eager", "fused"]
    assert any("miconv::norm.backward" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_SAMPLES)
def test_a_workload_is_right_as_shipped_and_channels_last(device, name, tmp_path):
    file, routes = tmp_path / "figures.json", ["contiguous", "unmodified", "fused"]
    sizes = ["--batch", 1, "--shape", *SMALL_SAMPLES[name]]
    python("benchmarks/models.py", name, "--device", device, *sizes, "--json", file, "--routes", *routes)
    figures = json.loads(file.read_text())["routes"]
    assert list(figures) == ["eager", *routes]
    assert all(figure["right"] and figure["errors"][0] > 0 for figure in figures.values())


@pytest.mark.parametrize(
    ("sizes", "message"),
    [(["--shape", 8, 8], "--shape takes 3 sizes"), (["--size", 8, "--shape", 3, 8, 8], "--size is")],
)
def test_sizes_that_do_not_fit_are_named(sizes, message):
    assert message in python("benchmarks/models.py", "upscaler", "--device", "cpu", *sizes, status=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_sweep_checks_each_direction(dtype):
    lines = python("benchmarks/cpu_sweep.py", "--shapes", 2, "--dtype", dtype, "--least", 0).splitlines()
    assert [line.split()[0] for line in lines] == ["dense", "pointwise"]
    assert all(line.endswith("0 of 3 under") for line in lines)


def test_a_row_takes_its_speeds_and_memory_from_one_route(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from report import model_table
    from suite import Run

    fields = ("seconds", "graph_seconds", "peak_bytes")
    figures = {
        "eager": (9, 3, 100),
        "contiguous": (6, 5, 90),
        "unmodified": (5, 1, 80),
        "fused": (4, 1.5, 70),
        "backend": (3, 2, 40),
    }
    routes = {name: dict(zip(fields, values, strict=True)) for name, values in figures.items()}
    table = model_table([(Run("Net", "", {"all": 2, "unmodified": 1.3}), {"routes": routes})])
    header, _, row = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert dict(zip(header[-6:], row[-6:], strict=True)) == {
        "Speed": "2.00×",
        "In a graph": "1.50×",
        "Target": "2×",
        "Unmodified": "1.20×",
        "Its target": "1.3×, missed",
        "Memory": "40%",
    }
