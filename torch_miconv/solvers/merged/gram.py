"""A widening 1×1 layer and its training batch norm, by sums over the narrow input. See gram/algebra.h."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, NativeLaunch, View
from torch_miconv.passes.frame import Frame, cached_pass
from torch_miconv.passes.norm import Batch, finish_batch
from torch_miconv.passes.pass_program import PassProgram
from torch_miconv.problem.device import Device
from torch_miconv.problem.geometry import Geometry
from torch_miconv.problem.layout import Sizes, ceil_div, dense_strides
from torch_miconv.solvers.gpu.common import MAX_COUNT, MEMORY_BYTES_PER_SECOND
from torch_miconv.solvers.merged.base import OCTET, SeveralLayers, maps_each_pixel

_MOST_CHANNELS, _EXTRA_COLUMNS = 128, 4  # as in gram/products.h
_STAGE_BYTES = 27 << 10  # so that two thread blocks share a multiprocessor
_MOST_PARTIALS_BYTES = 10 << 20  # above this, u alone gets one thread block on each
_OVERHEAD_SECONDS = 40e-6  # of the small kernels, and of passes that the cache would have served


class GramNorm(SeveralLayers):
    name = "gram_norm"

    def takes(self, g: Geometry, dtype: torch.dtype) -> bool:
        """In float16 the matrix that couples the inputs' gradients would underflow."""
        fits = g.c % OCTET == g.k % OCTET == 0 and g.c <= _MOST_CHANNELS
        small = max(math.prod(g.x_shape), math.prod(g.y_shape)) < MAX_COUNT
        return maps_each_pixel(g) and fits and small and dtype is torch.bfloat16

    def saved_seconds(self, g: Geometry) -> float:
        """A step passes over the output five times less, and over the input four times more."""
        elements = 5 * math.prod(g.y_shape) - 4 * math.prod(g.x_shape)
        return 2 * elements / MEMORY_BYTES_PER_SECOND - _OVERHEAD_SECONDS

    def units(self, device: Device) -> Sequence[Unit]:
        return [_unit(device)]


def _unit(device: Device) -> Unit:
    return Unit.of("gpu/merged/gram.cu", device)


def _pitch(channels: int) -> int:
    """An odd number of octets, so that eight rows lie in different banks."""
    return 32 * ceil_div(channels, 16) + 16


class _GramProgram(PassProgram):
    """Its frame is the layer's output. Its first inputs are u and the weights."""

    def __init__(self, frame: Frame, inputs: int) -> None:
        super().__init__(frame)
        shape = (frame.shape[0], inputs, *frame.shape[2:])
        self.inputs, self.matrix = inputs, (frame.dtype, (self.channels, inputs))
        self.table = (self.wide, (self.channels + 1, inputs))
        self.u, self.weights = (
            self.input(frame.dtype, shape, dense_strides(shape, True)),
            self.input(*self.matrix),
        )

    def products(self, a: View, opened: View | None = None, passed: View | None = None) -> View:
        """Append the pass over a and u. Returns its partial sums."""
        channels, b = a.sizes[1], None if a is self.u else self.u
        tiles = ceil_div(channels, _MOST_CHANNELS)
        tile = min(16 * ceil_div(channels, 16 * tiles), channels)
        a_pitch, b_pitch = _pitch(tile), _pitch(self.inputs)
        before_b = a_pitch * (1 + bool(opened))
        row_bytes = before_b + b_pitch * bool(b)
        rows = _STAGE_BYTES // row_bytes // 16 * 16
        steps, row = ceil_div(self.count, rows), (channels, self.inputs + _EXTRA_COLUMNS)
        splits = max(self.device.cores // tiles, 1)
        if b or 2 * splits * math.prod(row) * self.wide.itemsize <= _MOST_PARTIALS_BYTES:
            splits *= 2
        partials = self.scratch(self.wide, (min(splits, steps), *row))
        self.step(
            _unit(self.device),
            "gram_products",
            **{"a": a, "b": b, "opened": opened, "passed": passed, "partials": partials},
            **{"a_channels": channels, "b_channels": self.inputs, "pixels": self.count, "tiles": tiles},
            **{"tile_octets": tile // OCTET, "b_octets": self.inputs // OCTET},
            **{"a_pitch": a_pitch, "b_pitch": b_pitch, "step_rows": rows, "steps": steps},
            **{
                "opened_at": rows * a_pitch,
                "b_at": rows * before_b * bool(b),
                "stage_bytes": rows * row_bytes,
            },
        )
        return partials

    def algebra(self, kernels: Sequence[str], arguments: dict[str, Argument]) -> None:
        for kernel in kernels:
            self.step(_unit(self.device), kernel, weights=self.weights, pixels=self.count, **arguments)


@cached_pass
def moments_launch(frame: Frame, inputs: int, batch: Batch) -> NativeLaunch:
    """From (u, weights, [running mean, variance, [count]]) to [mean, variance, table, statistics].

    The momentum follows the epilogue's scalars.
    """
    program = _GramProgram(frame, inputs)
    wide, vector = program.wide, (program.channels,)
    arguments: dict[str, Argument] = {name: program.output(wide, vector) for name in ("mean", "variance")}
    arguments |= {"table": program.output(*program.table), "partials": program.products(program.u)}
    arguments["gram"] = program.scratch(torch.float64, (inputs, inputs + _EXTRA_COLUMNS))
    arguments["moments"] = moments = program.scratch(wide, (1, 3, *vector))
    program.algebra(("gram_join", "gram_moments"), arguments)
    finish_batch(program, batch, {"partials": moments, "adjacent": 1})
    return program.load("gram_norm.moments")


class Asked(NamedTuple):
    """What a backward launch has and gives."""

    scale: torch.dtype | None
    shift: torch.dtype | None
    activated: bool
    input: bool  # whether u's gradient is wanted
    weight_layout: tuple[Sizes, Sizes]

    @property
    def outputs(self) -> list[str]:
        for_input = ("scaled_weights", "gradient_bias", "feedback", "feedback_bias")
        vectors = [f"{name}_gradient" for name in ("scale", "shift") if getattr(self, name)]
        return ["weight_gradient", *vectors, *["passed"] * self.activated, *for_input[: 4 * self.input]]


@cached_pass
def gradients_launch(frame: Frame, inputs: int, asked: Asked) -> NativeLaunch:
    """From (u, weights, dy, table, statistics, [scale], [y]) to what is `asked`. The scalar clips y."""
    program = _GramProgram(frame, inputs)
    wide, vector, dy = program.wide, (program.channels,), program.input(*program.full)
    arguments: dict[str, Argument] = {"table": program.input(*program.table)}
    arguments["invstd"] = program.batch_statistics(program.input(wide, (3, *vector)))["invstd"]
    arguments["scale"] = program.input(asked.scale, vector) if asked.scale else None
    y = program.input(*program.full) if asked.activated else None
    like_weights = (frame.dtype, *asked.weight_layout)
    layouts: dict[str, Any] = {
        "weight_gradient": like_weights,
        "scale_gradient": (asked.scale, vector),
        "shift_gradient": (asked.shift, vector),
        "passed": program.full,
        "scaled_weights": like_weights,
        "feedback": (frame.dtype, (inputs, *like_weights[1][1:])),
    }
    made = {name: program.output(*layouts.get(name, (wide, (inputs,)))) for name in asked.outputs}
    arguments |= {"partials": program.products(dy, y, made.get("passed")), **made}
    arguments["coefficients"] = program.scratch(wide, (program.channels, 2))
    if not asked.input:
        arguments["scaled_weights"] = program.scratch(*program.matrix)
    program.algebra(("gram_gradients", "gram_feedback")[: 1 + asked.input], arguments)
    return program.load("gram_norm.gradients")
