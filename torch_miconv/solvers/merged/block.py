"""What the solvers of an inverted residual block share: finding one, and declaring its tensors."""

import math
from typing import Any, NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.passes import frame
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import is_dense
from torch_miconv.solvers.merged.base import Group, GroupProgram, Member

ACTIVATIONS = ("clipped_relu", "silu", "hardswish")


class Block(NamedTuple):
    expand: Member
    depthwise: Member
    project: Member | None
    mean: Member | None

    @property
    def variant(self) -> tuple[int, ...]:
        g = self.depthwise.problem.geometry
        return g.filter[0], g.stride[0], int(bool(self.project))


def _is_cpu_stem(layer: Member) -> bool:
    """The CPU's kernel also begins with a stem whose operands are dense, in either layout."""
    problem, g = layer.problem, layer.problem.geometry
    if layer.kind != "stem" or problem.device.type != "cpu" or g.taps > 49 or min(g.pad_low) < 0:
        return False
    operands = zip(problem.shapes[:2], (problem.first_strides, problem.second_strides), strict=True)
    return all(is_dense(*each) or is_dense(*each, True) for each in operands)


def block_of(group: Group) -> Block | None:
    expand, depthwise, last = (*group, None)[:3]
    if not (expand and expand.problem and depthwise and depthwise.problem) or expand.is_seen:
        return None
    if not (expand.is_pointwise or _is_cpu_stem(expand)):
        return None
    g, mean = depthwise.problem.geometry, last if last and last.kind == "mean" else None
    square = len(g.filter) == 2 and len(set(g.filter)) == len(set(g.stride)) == math.prod(g.dilation) == 1
    if not (square and g.groups == g.c == g.k and all(0 <= low < g.filter[0] for low in g.pad_low)):
        return None
    project = None if mean else last
    if project and (depthwise.is_seen or not project.is_pointwise or project.activation != "identity"):
        return None
    # Padding goes through the activation, which must leave it zero.
    if any("residual" in each.tensors or each.scalars.alpha < 0 for each in (expand, depthwise)):
        return None
    fits = expand.activation == depthwise.activation and expand.activation in ACTIVATIONS
    return Block(expand, depthwise, project, mean) if fits else None


def emit_block(
    program: GroupProgram, block: Block, device: Device, kernel: tuple[Unit, str], parts: int, **own: Any
) -> None:
    """For a mean, the kernel leaves `parts` rows of sums, in the order of their samples."""
    g, arguments = block.depthwise.problem.geometry, dict[str, Any](source=program.source(block.expand))
    for name, layer in zip(Block._fields[:3], block, strict=False):
        arguments |= program.layer(name, layer) if layer else {}
    # Among moments, the means are every other row. Nothing reads the rest.
    sums_pitch = math.prod(block.mean.layout[1][1:]) if block.mean else 0
    sums = program.scratch(torch.float32, (parts, sums_pitch // g.c, g.c)) if block.mean else None
    result = program.result(block.project or block.depthwise)
    program.step(
        *kernel,
        result=result,
        sums=sums,
        sums_pitch=sums_pitch,
        hidden=g.c,
        padding=g.pad_low,
        **arguments,
        **own,
    )
    if block.mean:
        pixels = math.prod(g.output)
        program.step(
            frame.unit("statistics", device),
            "sample_sums",
            partials=sums,
            sums=program.result(block.mean),
            adjacent=1,
            doubles=False,
            channels=g.c,
            samples=g.n,
            count=g.n * pixels,
            divisor=pixels,
        )
