"""The GPU's kernel for the two small layers of a squeeze-and-excite block."""

from typing import NamedTuple

from torch_miconv.native.program import Argument, NativeLaunch, Program
from torch_miconv.passes.frame import Frame, cached_pass, unit
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import ACTIVATIONS
from torch_miconv.problem.layout import ceil_div

_MOST_CHANNELS, _MOST_HIDDEN = 4096, 1024  # as in csrc/gpu/portable/gate.cu
_MOST_WEIGHTS = 1 << 18  # that a core reads for its samples. With more, two matrix products are faster.


class GateLayer(NamedTuple):
    rows: int
    has_bias: bool
    activation: str


def has_gate_kernel(frame: Frame, first: GateLayer, second: GateLayer) -> bool:
    samples, channels = frame.shape[:2]
    if (
        frame.device.type != "cuda"
        or frame.dtype.itemsize > 4
        or not samples * channels * first.rows * second.rows
    ):
        return False
    weights = ceil_div(samples, Device.of(frame.device).cores) * first.rows * (channels + second.rows)
    fits = max(channels, second.rows) <= _MOST_CHANNELS and first.rows <= _MOST_HIDDEN
    return fits and weights <= _MOST_WEIGHTS


@cached_pass
def gate_launch(frame: Frame, first: GateLayer, second: GateLayer) -> NativeLaunch:
    """From (x, weight, [bias], weight, [bias]) to [y]. The scalars are each activation's three in turn."""
    program, (samples, columns, *pixel) = Program(), frame.shape
    views: dict[str, Argument] = {"x": program.input(frame.dtype, (samples, columns))}
    for name, layer in (("first", first), ("second", second)):
        views[f"{name}_weight"] = program.input(frame.dtype, (layer.rows, columns))
        views[f"{name}_bias"] = program.input(frame.dtype, (layer.rows,)) if layer.has_bias else None
        columns = layer.rows
    result = program.output(frame.dtype, (samples, columns, *pixel))
    modes = [ACTIVATIONS.index(layer.activation) for layer in (first, second)]
    program.step(unit("gate", Device.of(frame.device)), "gate", result=result, activations=modes, **views)
    return program.load("gate")
