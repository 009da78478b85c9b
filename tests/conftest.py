import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings
from no_hopper import switch_hopper_off

from torch_miconv.native import extension, toolchain
from torch_miconv.selection import database, dispatch
from torch_miconv.solvers.registry import units_for

pytest.register_assert_rewrite("forcing", "reference", "solver_checks")

# PyTorch's test tools call this when they are imported. It would freeze the flags that our tests set.
torch.backends.disable_global_flags = lambda: None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-hopper", action="store_true", help="switch off the kernels that only Hopper has")


def pytest_sessionstart(session):
    """Before a run of the whole suite, compile side by side what the tests would compile one by one."""
    config = session.config
    if (
        config.option.file_or_dir
        or config.option.keyword
        or config.option.collectonly
        or hasattr(config, "workerinput")
    ):
        return
    extension.build(unit for device in toolchain.build_targets() for unit in units_for(device))


def pytest_configure(config):
    if config.option.no_hopper:
        switch_hopper_off(pytest.MonkeyPatch())
    # Importing Ultralytics would look up hosts, write to the home folder and give child processes one thread.
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=scratch.name)
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    # xdist's workers share the cores, so each gets few threads, which sleep while they wait.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the workers, which start after this
    if hasattr(config, "workerinput"):
        torch.set_num_threads(2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "igemm_triton-" in item.name:  # forcing it compiles hundreds of kernels
            item.add_marker("slow")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """Each test starts from the same seed, with float32 meaning float32. A test of TF32 asks for it."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def empty_database(tmp_path, monkeypatch):
    """A cache of the test's own, for child processes too, that shares only the compiled kernels."""
    kernels = extension.kernel_folder()
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("MICONV_CACHE_DIR", str(tmp_path))
    dispatch.forget_launches()
    yield
    database.clear()
    dispatch.forget_launches()


@pytest.fixture
def attempts(monkeypatch):
    """The class of each module that Dynamo is asked to capture."""
    from torch_miconv.rewrite.capture import dynamo

    names, capture = [], dynamo.capture

    def counted(scope, *rest):
        names.append(type(scope["self"]).__name__)
        return capture(scope, *rest)

    monkeypatch.setattr(dynamo, "capture", counted)
    return names
