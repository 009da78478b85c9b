"""MIOpenDriver's command line for a convolution."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_miconv.cli.common import UsageError
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.geometry import Geometry, resolve
from torch_miconv.problem.layout import dense_strides
from torch_miconv.selection.command_log import OPERATIONS
from torch_miconv.selection.options import one_of
from torch_miconv.solvers.registry import solver_names
from torch_miconv.support.torch_state import tf32_allowed, tf32_overridden

DTYPES = {word: str(dtype).removeprefix("torch.") for dtype, word in OPERATIONS.items()}
FUSED = "CBAInfer"  # MIOpen's convolution, bias and activation, whose flags have meanings of their own
OPERATION = re.compile(rf"(?:conv|{FUSED})(?:(?:b?fp|bf|int)\d+)?")  # those that we refuse, too

_AXES = "dhw"
_PER_AXIS = {
    "in_": ("!HW", 32),
    "fil_": ("@yx", 3),
    "pad_": ("$pq", 0),
    "conv_stride_": ("#uv", 1),
    "dilation_": ("^lj", 1),
    "trans_output_pad_": ("%YX", 0),
}
# Each flag's long name, letter and default. The default's type is the flag's.
FLAGS: dict[str, tuple[str, int | str]] = {
    "batchsize": ("n", 100),
    "in_channels": ("c", 3),
    "out_channels": ("k", 32),
    **{
        stem + axis: (letter, default)
        for stem, (letters, default) in _PER_AXIS.items()
        for axis, letter in zip(_AXES, letters, strict=True)
    },
    "spatial_dim": ("_", 2),
    "group_count": ("g", 1),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", 0),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    "bias": ("b", 0),
    "math_type": ("M", -1),
    "verify": ("V", 1),
    "iter": ("i", 10),
    "search": ("s", 0),
    "solution": ("S", "-1"),
}
_IGNORED = {
    "time": "t",
    "wall": "w",
    "printconv": "P",
    "pad_val": "r",
    "verification_cache": "C",
    "gpualloc": "G",
    "dump_output": "o",
    "init_output_nan": "N",
    "tuning_policy": "&",
    "gpubuffer_check": "~",
    "use_hip_graph": "J",
}
_DEFAULT_ONLY = {
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
}
_DATA_FILES = {"in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D"}
_LETTERS = {name: entry[0] for name, entry in (FLAGS | _DEFAULT_ONLY).items()} | _IGNORED | _DATA_FILES
_NAMES = {spelling: name for name, letter in _LETTERS.items() for spelling in (f"-{letter}", f"--{name}")}
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")


class Command(NamedTuple):
    dtype: torch.dtype
    geometry: Geometry
    transposed: bool
    passes: tuple[Direction, ...]  # as the user's op sees them
    channels_last: tuple[bool, bool, bool]  # of x, w and y
    bias: bool
    verify: bool
    iterations: int
    search: bool
    solver: str | None
    tf32: bool | None  # None leaves it to PyTorch's setting

    def problem(self, pass_: Direction, device: torch.device) -> Problem:
        g, direction = self.geometry, pass_
        if self.transposed and pass_ is not Direction.BACKWARD_WEIGHTS:
            direction = Direction.BACKWARD_DATA if pass_ is Direction.FORWARD else Direction.FORWARD
        lasts = direction.by_role(*self.channels_last)
        first, second, _ = map(dense_strides, direction.by_role(g.x_shape, g.w_shape, g.y_shape), lasts)
        allowed = tf32_allowed() if self.tf32 is None else self.tf32 and not tf32_overridden()
        tf32 = device.type == "cuda" and self.dtype == torch.float32 and allowed
        epilogue = Epilogue(self.dtype if self.bias and pass_ is Direction.FORWARD else None)
        return Problem(
            direction, g, self.dtype, Device.of(device), first, second, lasts[2], True, tf32, epilogue
        )


def _read_flags(words: Sequence[str]) -> dict[str, Any]:
    given: dict[str, str] = {}
    for position in range(0, len(words), 2):
        flag, *value = words[position : position + 2]
        if flag not in _NAMES:
            raise ValueError(
                f"unknown flag {flag!r}" if flag.startswith("-") else f"expected a flag, got {flag!r}"
            )
        if not value or value[0] in _NAMES:
            raise ValueError(f"{flag} needs a value")
        given[_NAMES[flag]] = value[0]
    values: dict[str, Any] = {name: default for name, (_, default) in FLAGS.items()}
    for name, word in given.items():
        if name in _DATA_FILES:
            raise ValueError(f"data files are not supported: {_spelled(name)}")
        if name in _DEFAULT_ONLY and word != _DEFAULT_ONLY[name][1]:
            raise ValueError(f"{_spelled(name)} is supported only at its default, {_DEFAULT_ONLY[name][1]}")
        if isinstance(values.get(name), int) and not _INTEGER.fullmatch(word):
            raise ValueError(f"{_spelled(name)} needs a whole number, got {word!r}")
        if name in values:
            values[name] = type(values[name])(word)
    return values


def _spelled(name: str) -> str:
    return f"-{_LETTERS[name]} (--{name})"


def _within(values: dict[str, Any], name: str, least: int, most: int | None = None) -> int:
    if values[name] < least or (most is not None and values[name] > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{_spelled(name)} must be {bounds}, got {values[name]}")
    return values[name]


def _geometry(values: dict[str, Any], transposed: bool) -> Geometry:
    axes = _AXES[-_within(values, "spatial_dim", 2, 3) :]
    size, filter_, padding, stride, dilation, output_padding = (
        tuple(_within(values, stem + axis, min(default, 1)) for axis in axes)
        for stem, (_, default) in _PER_AXIS.items()
    )
    n, c, k = (_within(values, name, 1) for name in ("batchsize", "in_channels", "out_channels"))
    groups = _within(values, "group_count", 0) or 1
    if c % groups or k % groups:
        raise ValueError(f"-c {c} and -k {k} must be multiples of -g {groups}")
    pad_mode = one_of(("default", "same", "valid"), values["pad_mode"], _spelled("pad_mode"))
    applies = not transposed and (max(dilation) == 1 or max(filter_) == 1)
    if applies and pad_mode == "same":
        padding = tuple(max(r - (h % u or u), 0) // 2 for h, r, u in zip(size, filter_, stride, strict=True))
    elif applies and pad_mode == "valid":
        padding = (0,) * len(axes)
    weight = (c, k // groups, *filter_) if transposed else (k, c // groups, *filter_)
    return resolve(
        (n, c, *size), weight, stride, padding, dilation, groups, output_padding if transposed else None
    )


def _layouts(values: dict[str, Any]) -> list[bool]:
    """Whether the input, filter and output are channels-last. One that is not given follows one that is."""
    names, valid = ("in_layout", "fil_layout", "out_layout"), ("nchw", "nhwc", "ncdhw", "ndhwc")
    given = {
        name: one_of(valid, values[name], _spelled(name)).endswith("c") for name in names if values[name]
    }
    return [given.get(name, next(iter(given.values()), False)) for name in names]


def parse(words: Sequence[str]) -> Command:
    """From `conv` and its flags."""
    try:
        if words[0] not in DTYPES:
            raise ValueError(f"{words[0]} is not supported, only {', '.join(DTYPES)}")
        values = _read_flags(words[1:])
        transposed = one_of(("conv", "trans"), values["mode"], _spelled("mode")) == "trans"
        mask, (given, filter_, made) = _within(values, "forw", 0, 7) or 7, _layouts(values)
        solution = values["solution"]
        return Command(
            getattr(torch, DTYPES[words[0]]),
            _geometry(values, transposed),
            transposed,
            tuple(direction for bit, direction in enumerate(Direction) if mask >> bit & 1),
            (made, filter_, given) if transposed else (given, filter_, made),
            bool(_within(values, "bias", 0, 1)),
            bool(_within(values, "verify", 0, 1)),
            _within(values, "iter", 1),
            bool(_within(values, "search", 0, 1)),
            None if _INTEGER.fullmatch(solution) else one_of(solver_names(), solution, _spelled("solution")),
            {-1: None, 0: True, 1: False}[_within(values, "math_type", -1, 1)],
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(error) from None
