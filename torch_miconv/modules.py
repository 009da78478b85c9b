"""Subclasses of torch.nn's convolutions that differ only in the kernels they run."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from torch_miconv import functional
from torch_miconv.support.notices import refuse_script, warn_of_quantization
from torch_miconv.support.torch_modules import ConvBase, ConvForward, output_padding, padded


class _Ours(ConvBase):
    _function: ClassVar[Callable[..., Tensor]]
    __prepare_scriptable__ = refuse_script

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:
            warn_of_quantization()
        super().__setattr__(name, value)


class _Transposed(_Ours):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        input, padding = padded(self, input)
        extra = output_padding(self, input, output_size)
        return type(self)._function(
            input, self.weight, self.bias, self.stride, padding, extra, self.groups, self.dilation
        )


class Conv1d(_Ours, ConvForward, nn.Conv1d):
    """See `torch.nn.Conv1d`."""

    _function = functional.conv1d


class Conv2d(_Ours, ConvForward, nn.Conv2d):
    """See `torch.nn.Conv2d`."""

    _function = functional.conv2d


class Conv3d(_Ours, ConvForward, nn.Conv3d):
    """See `torch.nn.Conv3d`."""

    _function = functional.conv3d


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """See `torch.nn.ConvTranspose1d`."""

    _function = functional.conv_transpose1d


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """See `torch.nn.ConvTranspose2d`."""

    _function = functional.conv_transpose2d


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """See `torch.nn.ConvTranspose3d`."""

    _function = functional.conv_transpose3d
