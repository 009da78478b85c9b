import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("forcing", "reference")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """Each test starts from the same seed, with float32 meaning float32. A test of TF32 asks for it."""
    torch.manual_seed(0)
    torch._C._set_cudnn_allow_tf32(False)  # importing PyTorch's test samples freezes torch.backends
