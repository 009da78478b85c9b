"""Copies by the finishing pass, which a launch graph can replay as it cannot PyTorch's."""

from torch import Tensor

from torch_miconv.native.launch_graph import is_recording, run, spoil
from torch_miconv.passes.frame import Frame, dense, is_channels_last, is_readable
from torch_miconv.passes.norm import forward_launch
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import even_step
from torch_miconv.support.torch_state import is_lazy


def _is_even(x: Tensor) -> bool:
    return even_step(x.shape[2:], x.stride()[2:]) is not None and not is_lazy(x)


def laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """As `dense`, outside autograd."""
    if is_readable(x, channels_last) or not (is_recording() and _is_even(x)):
        return dense(x, channels_last)
    return run(forward_launch(Frame.of(x, channels_last), Epilogue(), None, False, x.stride()), (x,))[0]


def copy_into(destination: Tensor, x: Tensor) -> None:
    """Outside autograd. The two differ only in strides, and the destination's pixels are evenly spaced."""
    if _is_even(x):
        frame, epilogue = (
            Frame.of(x, is_channels_last(destination)),
            Epilogue(destination_strides=destination.stride()),
        )
        run(forward_launch(frame, epilogue, None, False, x.stride()), (x, destination))
    else:
        spoil()
        destination.copy_(x)
