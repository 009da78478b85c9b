"""PyTorch's copies, outside autograd, and made so that a launch graph can replay them."""

from torch import Tensor

from torch_miconv.native.launch_graph import run_foreign
from torch_miconv.passes.frame import dense, is_readable


def laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """As `dense`."""
    if is_readable(x, channels_last):
        return x
    return run_foreign(lambda x: [dense(x.detach(), channels_last)], (x,))[0]


def copy_into(destination: Tensor, x: Tensor) -> None:
    run_foreign(_copy, (destination, x))


def _copy(destination: Tensor, x: Tensor) -> list[Tensor]:
    destination.copy_(x.detach())
    return []
