"""The tuning database never stops a job."""

import dataclasses
import errno
import json
import multiprocessing
import random
import time
import warnings
from pathlib import Path

import pytest
import torch
from processes import python
from reference import assert_close, reference

import torch_miconv as mc
from torch_miconv.cli import main
from torch_miconv.selection import database, dispatch
from torch_miconv.selection.options import Options
from torch_miconv.support import notices

pytestmark = pytest.mark.usefixtures("empty_database")

X, W = torch.randn(2, 16, 9, 9), torch.randn(16, 16, 3, 3)


def measured_call():
    """Returns the warnings of two calls that each consult the database."""
    notices.warn_once.cache_clear()
    with mc.options(find="measure"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            dispatch.forget_launches()
            assert_close(mc.functional.conv2d(X, W), reference(torch.conv2d, X, W))
    return [str(warning.message) for warning in caught]


def stored():
    return database.lookup(mc.Problem.from_tensors(X, W), Options())


@pytest.fixture
def record_path():
    assert not measured_call()
    (path,) = database.folder().iterdir()
    return path


def test_second_process_reuses_a_result_without_timing(record_path):
    script = f"""
import torch, torch_miconv as mc
from torch_miconv.selection import choose
from torch_miconv.selection import dispatch
torch.set_num_threads({torch.get_num_threads()})
choose.search = None
with mc.options(find="search"), dispatch.watch() as selections:
    mc.functional.conv2d(torch.randn({X.shape}), torch.randn({W.shape}))
print(selections[0].choice)
"""
    assert python("-c", script).strip() == str(stored())


def test_key_tells_problems_and_devices_apart():
    problem = mc.Problem.from_tensors(X, W)
    others = [
        mc.Problem.from_tensors(X.double(), W.double()),
        mc.Problem.from_tensors(X, W, padding=1),
        mc.Problem.from_tensors(X, W, direction="backward-data"),
        mc.Problem.from_tensors(X, W.contiguous(memory_format=torch.channels_last)),
        dataclasses.replace(problem, device=problem.device._replace(cores=999)),
        dataclasses.replace(problem, epilogue=problem.epilogue._replace(activation="relu")),
        dataclasses.replace(problem, aligned=False),
    ]
    assert len({json.dumps(database.key_of(one, Options())) for one in (problem, *others)}) == 1 + len(others)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "solv', b"\xff\x00\x80", b"[1]", b'{"format": 1}', b"[" * 10**5],
    ids=range(6),
)
def test_corrupt_record_warns_once_and_is_replaced(record_path, content):
    record_path.write_bytes(content)
    (warning,) = measured_call()
    assert "unreadable" in warning
    assert stored()


@pytest.mark.parametrize(
    "change", [{"solver": "gone"}, {"solver": "pointwise"}, {"config": {"panel": 10**9}}], ids=str
)
def test_choice_that_is_not_valid_here_is_not_run(record_path, change):
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | change))
    assert not stored()
    measured_call()
    assert stored()


def test_newer_format_is_left_untouched(record_path):
    record_path.write_text('{"format": 2}')
    (warning,) = measured_call()
    assert "newer" in warning
    assert main(["db", "clear"]) == 0
    assert record_path.read_text() == '{"format": 2}'


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_unwritable_folder_warns_once_and_the_result_still_serves(monkeypatch, code):
    def fail(path, *args, **kwargs):
        path.touch()
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(Path, "write_text", fail)
    (warning,) = measured_call()
    assert errno.errorcode[code] in warning
    assert stored()
    assert not list(database.folder().iterdir())


def write_for_ever(writer, finished):
    while True:
        for key in ({"writer": writer, "number": finished[writer]}, {"shared": True}):
            database.write(database.Record(key, "", "naive", {}, 1.0, "search"))
        finished[writer] += 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_eight_writers_killed_at_random_lose_nothing():
    notices.warn_once.cache_clear()
    context, chance = multiprocessing.get_context("fork"), random.Random(0)
    finished = context.RawArray("i", 8)
    writers = [context.Process(target=write_for_ever, args=(n, finished), daemon=True) for n in range(8)]
    for writer in writers:
        writer.start()
    for number, writer in enumerate(writers):
        while not finished[number] and writer.is_alive():
            time.sleep(0.001)
        time.sleep(chance.random() / 100)
        writer.kill()
        writer.join()
    keys = {tuple(record.key.values()) for record in database.records()}
    assert all(finished)
    assert keys >= {(True,), *((writer, number) for writer in range(8) for number in range(finished[writer]))}


def test_export_clear_import(record_path, tmp_path, capsys):
    choice, export = stored(), str(tmp_path / "my tuning.json")
    assert main(["db", "list"]) == main(["db", "export", export]) == main(["db", "clear"]) == 0
    assert "n=2 c=16 k=16" in capsys.readouterr().out
    assert not stored()
    assert main(["db", "import", export]) == 0
    assert stored() == choice


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-5], lambda text: text[:-1] + ', {"format": 2}]', lambda text: "{}"]
)
def test_damaged_export_imports_nothing(record_path, tmp_path, capsys, damage):
    export = tmp_path / "tuning.json"
    main(["db", "export", str(export)])
    database.clear()
    export.write_text(damage(export.read_text()))
    assert main(["db", "import", str(export)]) == 2
    assert "nothing was imported" in capsys.readouterr().err
    assert not stored()


def test_a_key_with_solvers_switched_off_is_that_of_format_1(monkeypatch):
    def key(setting):
        monkeypatch.setenv("MICONV_SOLVERS", setting)
        return database.key_of(mc.Problem.from_tensors(X, W), Options())

    remaining = "depthwise depthwise_sm90 grouped igemm igemm_sm90 igemm_tiled igemm_triton naive pointwise"
    assert key("-winograd,-stem") == key("") | {"solvers": remaining.split()}
    settings = ["", "-planar", "-amx", "-winograd", "-winograd,-planar", "planar,naive", "naive"]
    assert len({json.dumps(key(setting)) for setting in settings}) == len(settings)
