"""A norm over the channels of each pixel, with its activation."""

import math

from torch_miconv.native.program import NativeLaunch
from torch_miconv.passes.channel_walk import GPU_ACCESS_BYTES
from torch_miconv.passes.frame import Frame, cached_pass, unit
from torch_miconv.passes.pass_program import PassProgram
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import Epilogue, accumulator_dtype
from torch_miconv.problem.layout import ceil_div

KINDS = ("layer", "rms", "unit")  # as PixelKind in csrc/common/pixel_norm.h
MOST_CHANNELS = 3072  # that a GPU's largest team holds

_CPU_MOST_PIXELS = 512  # that a team adds up, which bounds the rounding error

# As in csrc/gpu/portable/pixel_norm/.
_HELD = (16, 24)  # elements of a channels-last pixel that a thread keeps in registers
_TILE_THREADS, _WARP = 256, 32
_MOST_PIXELS = 2**30  # that the kernel for planes counts

_THREADS_PER_CORE = {16: 512, 24: 384}  # in backward, by what they hold. Forward has room for twice as many.
_MOST_ROUNDS = 4, 64  # of a block, forward and backward. Many short blocks keep the memory busier than few.
_TILE_BYTES = 32 << 10  # of each tensor
_RUN_BYTES = 64  # of a plane, that a tile should have
_TILE_ROUNDS = 1, 8


def _blocks(steps: int, resident: int, most_rounds: int) -> dict[str, int]:
    """Each block takes `rounds` of the steps, so that the blocks nearly fill their last wave."""
    rounds = ceil_div(steps, resident * ceil_div(steps, resident * most_rounds))
    return {"rounds": rounds, "blocks": ceil_div(steps, rounds)}


def _rows(program: PassProgram, backward: bool) -> tuple[dict[str, int], int]:
    """The channels-last kernel's arguments, and its rows of partial sums."""
    pixels, channels, cores = program.count, program.channels, program.device.cores
    if program.device.type == "cpu":
        teams = min(pixels, cores * ceil_div(pixels, _CPU_MOST_PIXELS * cores))
        return {"teams": teams}, teams
    ragged = channels * program.full[0].itemsize % GPU_ACCESS_BYTES
    sizes = {held: 1 << (ceil_div(channels, held) - 1).bit_length() for held in _HELD[bool(ragged) :]}
    held = min(sizes, key=lambda held: held * sizes[held])
    # Wide pixels need larger and longer blocks to repay their constants and their partial sums.
    wide, room = sizes[held] > _WARP and not ragged, _THREADS_PER_CORE[held]
    threads = room if wide else 256 if room % 256 == 0 else 128
    resident = cores * room * (2 - backward) // threads
    blocks = _blocks(ceil_div(pixels * sizes[held], threads), resident, _MOST_ROUNDS[backward or wide])
    return {"held": held, "team_size": sizes[held], "threads": threads, **blocks}, blocks["blocks"]


def _shared_bytes(frame: Frame, backward: bool, columns: int) -> int:
    """Of the kernel for contiguous tensors, whose tile is all channels by `columns` vectors of pixels."""
    channels, wide = frame.shape[1], accumulator_dtype(frame.dtype).itemsize
    exchange = GPU_ACCESS_BYTES // frame.dtype.itemsize * _TILE_THREADS * wide
    pairs = channels * (1 + backward * ceil_div(columns, _WARP))
    return (1 + backward) * channels * columns * GPU_ACCESS_BYTES + exchange + 2 * pairs * wide


def takes_planes(frame: Frame, backward: bool) -> bool:
    """Whether a tile is wide enough that the kernel for contiguous tensors beats two transposes."""
    room = architecture_of(device := Device.of(frame.device)).shared_kib << 10
    countable = math.prod(frame.shape) < _MOST_PIXELS * frame.shape[1]
    return (
        device.type != "cpu" and countable and _shared_bytes(frame, backward, 2 + 2 * backward) <= room // 2
    )


def _planes(program: PassProgram, frame: Frame, backward: bool) -> tuple[dict[str, int], int]:
    """As `_rows`."""
    device, lanes = program.device, GPU_ACCESS_BYTES // frame.dtype.itemsize
    chunk, room = math.gcd(math.prod(frame.shape[2:]), lanes), architecture_of(device).shared_kib << 10
    columns = _TILE_THREADS * chunk // lanes
    while columns > 1:
        large = program.channels * columns * GPU_ACCESS_BYTES > _TILE_BYTES
        few = program.count < columns * lanes * device.cores
        if _shared_bytes(frame, backward, columns) <= room // 2 and not (
            (large or few) and columns * GPU_ACCESS_BYTES > _RUN_BYTES
        ):
            break
        columns //= 2
    needed = _shared_bytes(frame, backward, columns)
    resident = device.cores * max(1, min(4 - backward, room // (needed + 1024)))
    blocks = _blocks(ceil_div(program.count, columns * lanes), resident, _TILE_ROUNDS[backward])
    shape = {"columns": columns, "chunk": chunk, "shared_bytes": needed, "most_shared_bytes": room}
    return shape | blocks, blocks["blocks"] * ceil_div(columns, _WARP)


def _plan(program: PassProgram, frame: Frame, backward: bool) -> tuple[str, dict[str, int], int]:
    if frame.channels_last or math.prod(frame.shape[2:]) == 1:
        return "pixel_norm", *_rows(program, backward)
    return "planar_pixel_norm", *_planes(program, frame, backward)


@cached_pass
def forward_launch(frame: Frame, kind: str, epilogue: Epilogue) -> NativeLaunch:
    """From (x, *epilogue inputs) to [[y]].

    The epilogue has a scale, a shift, an activation and a destination at most. The kernel must be able to
    read that destination.
    """
    program = PassProgram(frame)
    arguments = {"x": program.image("x"), **program.epilogue(epilogue, *program.full)}
    kernel, plan, _ = _plan(program, frame, False)
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(library, kernel, kind=KINDS.index(kind), **plan, **arguments)
    return program.load("norm.channel")


@cached_pass
def backward_launch(frame: Frame, kind: str, epilogue: Epilogue, wanted: tuple[str, ...]) -> NativeLaunch:
    """From (dy, x, *epilogue inputs) to the wanted gradients of "x", "scale" and "shift"."""
    program = PassProgram(frame)
    arguments = {name: program.image(name) for name in ("dy", "x")}
    arguments |= program.epilogue(epilogue, *program.full, outputs=False)  # type: ignore[arg-type]
    made = {
        f"{name}_gradient": program.output(
            *(program.full if name == "x" else epilogue.layout_of(name, *program.full))
        )
        for name in wanted
    }
    (kernel, plan, rows), dx = _plan(program, frame, True), made.pop("x_gradient", None)
    partials = program.scratch(program.wide, (rows, 2, program.channels))
    library = unit("pixel_norm", program.device, frame.dtype)
    program.step(library, kernel, kind=KINDS.index(kind), result=dx, partials=partials, **plan, **arguments)
    if made:
        program.reduce("finish_sums", {"partials": partials, "adjacent": 1, **made})
    return program.load("norm.channel.backward")
