"""A gate and the 1×1 layer behind it on the CPU: csrc/cpu/igemm.cpp multiplies as it stages the source."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import ACTIVATIONS
from torch_miconv.solvers.cpu import igemm, tiled
from torch_miconv.solvers.cpu.layer import layer_of
from torch_miconv.solvers.merged.base import Group, GroupProgram, MergingSolver


class CpuGatedPointwise(MergingSolver):
    name = "pointwise_pair"
    device_types = ("cpu",)
    most_share = math.inf  # the estimate of a separate gate is a GPU's; `is_proven` decides

    def serves(self, device: Device) -> bool:
        return device.type == "cpu"

    def estimates(self, group: Group, device: Device) -> dict[Any, float]:
        gate, convolution = group[0], group[-1]
        if len(group) != 2 or gate.kind != "gate" or gate.is_seen or not convolution.is_pointwise:
            return {}
        if convolution.tensors["source"] != gate.result:
            return {}
        layer = layer_of(convolution.problem)
        plans = {
            tiling: igemm.gather_plan(layer, 1, igemm.Reading.VECTORS, tiling)
            for tiling in igemm.gather_tilings(layer, 1)
        }
        return {tiling: tiled.call_seconds(plan.cycles) for tiling, plan in plans.items() if plan.workers}

    def is_proven(self, group: Group) -> bool:
        """With few pixels, packing the weights at each call would cost more than the gate's own pass."""
        g = group[1].problem.geometry
        return bool(g.n * math.prod(g.output) >= g.k)

    def program(self, group: Group, device: Device, config: tiled.Tiling) -> GroupProgram:
        (gate, convolution), program = group, GroupProgram()
        problem, tensors = convolution.problem, convolution.tensors
        layer, epilogue = layer_of(problem), problem.epilogue
        program.scalars = convolution.scalars
        program.step(
            self.units(device)[0],
            "igemm",
            source=layer.shaped(program.source(gate)),
            gate=program.tensor(gate.tensors["gate"], problem.dtype, problem.shapes[0][:2]),
            w=program.tensor(tensors["weights"], problem.dtype, problem.shapes[1], problem.second_strides),
            result=layer.shaped(program.result(convolution)),
            activation=ACTIVATIONS.index(epilogue.activation),
            backward=False,
            packed=False,
            **{
                name: program.tensor(tensors[name], *epilogue.layout_of(name, *convolution.layout))
                for name in epilogue.inputs
            },
            **tiled.plan_arguments(
                program, layer, config, igemm.gather_plan(layer, 1, igemm.Reading.VECTORS, config)
            ),
        )
        return program

    def units(self, device: Device) -> Sequence[Unit]:
        return [tiled.unit_of("igemm", device, torch.float32, 1)]

    def folding_unit(self, device: Device, group: Group) -> Unit:
        """Never used, since one layer's inputs fit in a launch."""
        return self.units(device)[0]
