"""PyTorch's ambient state. Its private names stand here and nowhere else."""

import torch
from torch.autograd import forward_ad, profiler

any_autocast_enabled = torch._C._is_any_autocast_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
cudnn_benchmark = torch._C._get_cudnn_benchmark
deterministic = torch._C._get_deterministic_algorithms


def profiling() -> bool:
    return profiler._is_profiler_enabled


def under_transform() -> bool:
    """Whether forward-mode AD or a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def tf32_allowed() -> bool:
    """`cudnn.allow_tf32` writes through to this setting, whereas reading it fails once both APIs are used."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def recording() -> bool:
    """Whether torch.jit.trace or a dispatch mode is watching. They see registered operators alone."""
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0
