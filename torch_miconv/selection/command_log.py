"""MICONV_LOG=commands: each new problem as a line that `miconv replay` and MIOpenDriver take."""

import logging

import torch

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import suggests_channels_last
from torch_miconv.selection.options import logs_commands

OPERATIONS = {
    torch.float32: "conv",
    torch.float16: "convfp16",
    torch.bfloat16: "convbfp16",
    torch.float64: "convfp64",
}

_logger = logging.getLogger("torch_miconv.commands")


def command_line(problem: Problem) -> str:
    """What the flags cannot say is approximated: 1-D becomes one row, and uneven padding a longer input."""
    g, direction = problem.geometry.in_3d(), problem.direction
    uneven = zip(g.input, g.pad_low, g.pad_high, g.stride, strict=True)
    size = tuple(h if 0 <= low - high < u else h + high - low for h, low, high, u in uneven)
    axes = max(len(problem.geometry.input), 2)
    flags: dict[str, object] = {"-n": g.n, "-c": g.c, "-k": g.k}
    for names, values in (
        ("--in_d -H -W", size),
        ("--fil_d -y -x", g.filter),
        ("--pad_d -p -q", g.pad_low),
        ("--conv_stride_d -u -v", g.stride),
        ("--dilation_d -l -j", g.dilation),
    ):
        flags.update(zip(names.split()[-axes:], values[-axes:], strict=True))
    if axes == 3:
        flags["--spatial_dim"] = 3
    operands = map(suggests_channels_last, problem.shapes, (problem.first_strides, problem.second_strides))
    lasts = direction.by_name(next(operands), next(operands), problem.channels_last)
    if any(lasts):
        layouts = ("NCHW", "NHWC") if axes == 2 else ("NCDHW", "NDHWC")
        flags.update(zip(("-I", "-f", "-O"), (layouts[last] for last in lasts), strict=True))
    flags |= {"-g": g.groups, "-F": 1 << list(Direction).index(direction)}
    if problem.epilogue.bias and direction is Direction.FORWARD:
        flags["-b"] = 1
    if problem.device.type == "cuda" and problem.dtype == torch.float32 and not problem.tf32:
        flags["-M"] = 1
    return " ".join(
        ["miconv", OPERATIONS[problem.dtype], *(f"{flag} {value}" for flag, value in flags.items())]
    )


def log_command(problem: Problem) -> None:
    if not logs_commands() or any(0 in shape for shape in problem.shapes):
        return
    _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("%s", command_line(problem))
