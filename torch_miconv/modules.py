"""Subclasses of torch.nn's convolutions that differ only in the kernels they run."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from torch_miconv import functional
from torch_miconv.notices import warn_of_quantization


class _Ours(nn.modules.conv._ConvNd):
    _function: ClassVar[Callable[..., Tensor]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:
            warn_of_quantization()
        super().__setattr__(name, value)


class _Conv(_Ours):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: int | str | tuple[int, ...] = self.padding
        if self.padding_mode != "zeros":
            input, padding = (
                nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode),
                0,
            )
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Ours, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"Only `zeros` padding mode is supported for {type(self).__name__}")
        stride, padding, dilation, size = self.stride, self.padding, self.dilation, self.kernel_size
        extra = self._output_padding(input, output_size, stride, padding, size, len(size), dilation)  # type: ignore[arg-type]
        return type(self)._function(
            input, self.weight, self.bias, stride, padding, extra, self.groups, dilation
        )


class Conv1d(_Conv, nn.Conv1d):
    """See `torch.nn.Conv1d`."""

    _function = functional.conv1d


class Conv2d(_Conv, nn.Conv2d):
    """See `torch.nn.Conv2d`."""

    _function = functional.conv2d


class Conv3d(_Conv, nn.Conv3d):
    """See `torch.nn.Conv3d`."""

    _function = functional.conv3d


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """See `torch.nn.ConvTranspose1d`."""

    _function = functional.conv_transpose1d


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """See `torch.nn.ConvTranspose2d`."""

    _function = functional.conv_transpose2d


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """See `torch.nn.ConvTranspose3d`."""

    _function = functional.conv_transpose3d
