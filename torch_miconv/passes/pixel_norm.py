"""A norm over the channels of each pixel, with its activation, on channels-last tensors."""

from torch_miconv.native.program import NativeLaunch, View
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import Frame, cached_pass, unit
from torch_miconv.passes.pass_program import BARE, PassProgram
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import ceil_div, is_dense

KINDS = ("layer", "rms", "unit")  # as PixelKind in csrc/common/pixel_norm.h
MOST_CHANNELS = 3072  # whose two constants in float64 fill a GPU block's shared memory

_GPU_THREADS, _GPU_WARP = 256, 32
_GPU_HELD_VECTORS = 4  # that a thread keeps in registers
_CPU_MOST_PIXELS = 512  # that a team adds up, which bounds the rounding error


def _teams(program: PassProgram, backward: bool) -> dict[str, int]:
    pixels, cores = program.count, program.device.cores
    if program.device.type == "cpu":
        return {"teams": min(pixels, cores * ceil_div(pixels, _CPU_MOST_PIXELS * cores))}
    lanes = GPU_ACCESS_BYTES // program.full[0].itemsize
    lanes = 1 if program.channels % lanes else lanes
    vectors = program.channels // lanes
    held = 0
    if lanes > 1 and vectors <= _GPU_HELD_VECTORS * _GPU_WARP:  # backward needs more registers for each
        few = vectors <= (2 * _GPU_WARP if backward else _GPU_HELD_VECTORS)
        held = 2 if few else _GPU_HELD_VECTORS
    size = min(_GPU_WARP, 1 << (ceil_div(vectors, held or 2) - 1).bit_length())
    blocks_per_core = _GPU_HELD_VECTORS // (held or 2) if backward else 3 if held else 8
    blocks = min(ceil_div(pixels * size, _GPU_THREADS), cores * blocks_per_core)
    return {"lanes": lanes, "held": held, "team_size": size, "teams": blocks * _GPU_THREADS // size}


@cached_pass
def forward_launch(frame: Frame, kind: str, epilogue: Epilogue) -> NativeLaunch:
    """From (x, *epilogue inputs) to [[y]].

    The epilogue has a scale, a shift, an activation and a destination at most.
    """
    program = PassProgram(frame)
    arguments = {"x": program.input(*program.full), **program.epilogue(epilogue, *program.full)}
    result = arguments["result"]
    if epilogue.destination_strides and not is_dense(frame.shape, epilogue.destination_strides, True):
        arguments["result"] = program.scratch(frame.dtype, tuple(frame.shape), channels_last=True)
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(library, "pixel_norm", kind=KINDS.index(kind), **_teams(program, False), **arguments)
    if isinstance(written := arguments["result"], View) and written is not result:
        program.normalize(
            written, BARE | {"result": result}, Epilogue(destination_strides=epilogue.destination_strides)
        )
    return program.load("norm.channel")


@cached_pass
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
    rows = teams["teams"] * teams["team_size"] // _GPU_THREADS if teams.get("held") else teams["teams"]
    partials = program.scratch(program.wide, (rows, 2, program.channels))
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(
        library, "pixel_norm", kind=KINDS.index(kind), result=dx, partials=partials, **teams, **arguments
    )
    if made:
        program.reduce("finish_sums", {"partials": partials, "adjacent": 1, **made})
    return program.load("norm.channel.backward")
