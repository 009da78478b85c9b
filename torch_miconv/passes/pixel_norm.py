"""A norm over the channels of each pixel, with its activation, on channels-last tensors."""

import functools

from torch_miconv.native.program import NativeLaunch
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import CACHED_PASSES, Frame, unit
from torch_miconv.passes.pass_program import PassProgram
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div

KINDS = ("layer", "rms", "unit")  # as PixelKind in csrc/common/pixel_norm.h
MOST_CHANNELS = 3072  # whose two constants in float64 fill a GPU block's shared memory

_GPU_THREADS, _GPU_WARP = 256, 32
_GPU_BLOCKS_PER_CORE = {False: 8, True: 2}  # in backward, each team has a row of partials
_CPU_MOST_PIXELS = 512  # that a team adds up, which bounds the rounding error


def _teams(program: PassProgram, backward: bool) -> dict[str, int]:
    pixels, cores = program.count, program.device.cores
    if program.device.type == "cpu":
        return {"teams": min(pixels, cores * ceil_div(pixels, _CPU_MOST_PIXELS * cores))}
    lanes = GPU_ACCESS_BYTES // program.full[0].itemsize
    lanes = 1 if program.channels % lanes else lanes
    size = min(_GPU_WARP, 1 << (ceil_div(program.channels // lanes, 2) - 1).bit_length())
    blocks = min(ceil_div(pixels * size, _GPU_THREADS), cores * _GPU_BLOCKS_PER_CORE[backward])
    return {"lanes": lanes, "team_size": size, "teams": blocks * _GPU_THREADS // size}


@functools.lru_cache(CACHED_PASSES)
def forward_launch(frame: Frame, kind: str, epilogue: Epilogue) -> NativeLaunch:
    """From (x, *epilogue inputs) to [y]. The epilogue has a scale, a shift and an activation at most."""
    program = PassProgram(frame)
    arguments = {"x": program.input(*program.full), **program.epilogue(epilogue, *program.full)}
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(library, "pixel_norm", kind=KINDS.index(kind), **_teams(program, False), **arguments)
    return program.load("norm.channel")


@functools.lru_cache(CACHED_PASSES)
def backward_launch(frame: Frame, kind: str, epilogue: Epilogue, wanted: tuple[str, ...]) -> NativeLaunch:
    """From (dy, x, *epilogue inputs) to the wanted gradients of "x", "scale" and "shift"."""
    program = PassProgram(frame)
    arguments = {name: program.input(*program.full) for name in ("dy", "x")}
    arguments |= program.epilogue(epilogue, *program.full, outputs=False)  # type: ignore[arg-type]
    made = {
        f"{name}_gradient": program.output(
            *(program.full if name == "x" else epilogue.layout_of(name, *program.full))
        )
        for name in wanted
    }
    teams, dx = _teams(program, True), made.pop("x_gradient", None)
    partials = program.scratch(program.wide, (teams["teams"], 2, program.channels))
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(
        library, "pixel_norm", kind=KINDS.index(kind), result=dx, partials=partials, **teams, **arguments
    )
    if made:
        program.reduce("finish_sums", {"partials": partials, "adjacent": 1, **made})
    return program.load("norm.channel.backward")
