"""How a pass over a tensor is shared among threads. Each channel_walk.h in csrc/ follows these plans.

The tensor is [outer, channels, inner]: channels-last data has inner = 1. There are two ways through it.
By columns, it is a matrix whose every column belongs to one channel, and each lane of a vector has its own.
By planes, a whole vector lies within one channel.
"""

import math
from typing import NamedTuple

import torch

from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import Sizes, ceil_div, even_part

GPU_ACCESS_BYTES = 16
_GPU_THREADS = 256
_GPU_BLOCKS_PER_CORE = 2
_GPU_TILE_BYTES = 512  # of a row, at most
_GPU_LEAST_ROWS = 4  # per thread: one round of loads
_GPU_ROWS_WORTH_A_WAVE = 16  # fewer do not repay a further block's start and partials
_GPU_SMALL_PLANE = 256
_GPU_ROWS_FOR_SMALL_PLANES = 32  # with fewer, a partial for each column costs too much
_GPU_NARROW_TILE_BYTES = (256, 128)
_GPU_ROWS_FOR_NARROW_TILES = 32  # per thread, at most
_GPU_SPAN_ROWS = 32  # per thread, in a light pass
_GPU_WAVES_FOR_SPANS = 3
_GPU_LEAST_TEAM = 2  # whose accesses fill a sector
_GPU_TEAM = 32  # threads that share a piece of a plane, at most
_GPU_TEAM_VECTORS = 6, 16  # per thread: enough to repay its constants and its tally, and the most
_GPU_MOST_PLANES = 2**30  # the kernel counts their pieces in 32 bits

_CPU_VECTOR_BYTES = {"avx512": 64, "avx2": 32, "portable": 16}
_CPU_PIECE_VECTORS = 64  # whose constants and tallies stay in the first-level cache
_CPU_PLANES_PER_TASK = 16  # streams that the prefetcher can follow

_MOST_ROWS = 512  # that one lane adds up, which bounds the rounding error


class Walk(NamedTuple):
    arguments: dict[str, int]  # for the pass
    partial_rows: int
    partial_columns: int
    adjacent: int  # how many neighbouring columns of partials share a channel


def plan_walk(
    device: Device,
    dtype: torch.dtype,
    outer: int,
    channels: int,
    inner: int,
    backwards: bool = False,
    samples: int = 1,
    light: bool = False,
    gapped: bool = False,
) -> Walk:
    """The walk keeps `samples` apart, which are equal parts of `outer`.

    On a GPU, a walk `backwards` starts on what the kernel before it has left in the cache. A `light` pass
    leaves no partials and computes little, so it gains from having many short blocks. In a `gapped` walk
    some tensor is a slice of channels, so a row is one pixel. On a GPU that must be whole vectors.
    """
    if device.type == "cpu":
        return _cpu_walk(device, dtype, samples, outer // samples, channels, inner, gapped)
    walk = _gpu_walk(device, dtype, samples, outer // samples, channels, inner, backwards, light)
    return walk._replace(arguments=walk.arguments | {"gapped": True}) if gapped else walk


def plan_sample_walk(device: Device, dtype: torch.dtype, sizes: Sizes, channels_last: bool) -> dict[str, int]:
    """The SampleTiling of csrc/common/finish.h, for a walk that keeps the samples apart."""
    (samples, channels), pixels, on_cpu = sizes[:2], math.prod(sizes[2:]), device.type == "cpu"
    lanes = _cpu_lanes(device, dtype) if on_cpu else GPU_ACCESS_BYTES // dtype.itemsize
    planes = pixels > 1 and (channels == 1 or not channels_last)
    rows, columns = (ceil_div(pixels, lanes), channels) if planes else (pixels, ceil_div(channels, lanes))
    run = _GPU_TILE_BYTES // GPU_ACCESS_BYTES  # of vectors, that neighbouring threads read
    if on_cpu:
        tile_columns = 1 if planes else even_part(columns, _CPU_PIECE_VECTORS)
    else:
        tile_columns = even_part(columns, _GPU_THREADS // min(rows, run) if planes else run)
    tiles = ceil_div(columns, tile_columns)
    if on_cpu:
        chunks = min(rows, max(ceil_div(rows, _MOST_ROWS), ceil_div(device.cores, samples * tiles)))
    else:
        chunks = _gpu_chunks(device, samples * tiles, ceil_div(rows, _GPU_THREADS // tile_columns))
    return {"planes": planes, "rows": rows, "tile_columns": tile_columns, "tiles": tiles, "chunks": chunks}


def _cpu_lanes(device: Device, dtype: torch.dtype) -> int:
    return _CPU_VECTOR_BYTES[device.isa] // accumulator_dtype(dtype).itemsize


def _matrix(outer: int, channels: int, inner: int, lanes: int) -> tuple[int, int]:
    """Rows and width. Channels-last rows are joined where that makes a whole number of vectors."""
    fold = lanes // math.gcd(channels, lanes)
    if inner > 1 or outer % fold:
        fold = 1
    return outer // fold, channels * inner * fold


def _cpu_walk(
    device: Device, dtype: torch.dtype, samples: int, outer: int, channels: int, inner: int, gapped: bool
) -> Walk:
    lanes = _cpu_lanes(device, dtype)
    rows, width = _matrix(outer, channels, inner, 1 if gapped else lanes)
    planes = inner >= lanes
    if planes:
        vectors = ceil_div(inner, lanes)
        pieces = ceil_div(vectors, _MOST_ROWS)
        chunks = ceil_div(rows, min(_CPU_PLANES_PER_TASK, _MOST_ROWS // ceil_div(vectors, pieces)))
    else:
        pieces = ceil_div(width, _CPU_PIECE_VECTORS * lanes)
        sharers = ceil_div(device.cores, samples)
        chunks = min(rows, sharers * ceil_div(rows, _MOST_ROWS * sharers))
    arguments = {
        "planes": planes,
        "samples": samples,
        "rows": rows,
        "width": width,
        "inner": inner,
        "channels": channels,
        "chunks": chunks,
        "pieces": pieces,
    }
    if planes:
        return Walk(arguments, samples * chunks * pieces, channels * lanes, lanes)
    return Walk(arguments, samples * chunks, width, inner)


def _gpu_walk(
    device: Device,
    dtype: torch.dtype,
    samples: int,
    outer: int,
    channels: int,
    inner: int,
    backwards: bool,
    light: bool,
) -> Walk:
    lanes = GPU_ACCESS_BYTES // dtype.itemsize
    rows, width = _matrix(outer, channels, inner, lanes)
    common = {"samples": samples, "channels": channels, "backwards": backwards}
    suits_columns = inner < _GPU_SMALL_PLANE and outer >= _GPU_ROWS_FOR_SMALL_PLANES and width % lanes == 0
    if inner > 1 and not suits_columns and (planes := samples * outer * channels) < _GPU_MOST_PLANES:
        arguments = _gpu_planes(device, planes, inner, lanes)
        return Walk(common | arguments, samples * outer * arguments["pieces"], channels, 1)
    lanes = 1 if width % lanes else lanes
    columns = width // lanes

    def tiled(tile_bytes: int) -> dict[str, int]:
        tile_columns = even_part(columns, tile_bytes // (lanes * dtype.itemsize))
        tiles, tile_rows = ceil_div(columns, tile_columns), _GPU_THREADS // tile_columns
        chunks = _gpu_chunks(device, samples * tiles, ceil_div(rows, tile_rows))
        return {"tile_columns": tile_columns, "tile_rows": tile_rows, "tiles": tiles, "chunks": chunks}

    tiling = tiled(_GPU_TILE_BYTES)
    # Where a block has all rows of a sample, no kernel need merge the partials.
    for narrow in map(tiled, _GPU_NARROW_TILE_BYTES) if samples > 1 else ():
        short = rows <= narrow["tile_rows"] * _GPU_ROWS_FOR_NARROW_TILES
        tiling = narrow if short and narrow["chunks"] == 1 < tiling["chunks"] else tiling
    spans = ceil_div(rows, tiling["tile_rows"] * _GPU_SPAN_ROWS)
    waves = samples * tiling["tiles"] * spans / (device.cores * _GPU_BLOCKS_PER_CORE)
    tiling["span"] = 0
    if light and waves >= _GPU_WAVES_FOR_SPANS:
        span = tiling["tile_rows"] * ceil_div(rows, tiling["tile_rows"] * spans)
        tiling |= {"span": span, "chunks": ceil_div(rows, span)}
    sizes = {"lanes": lanes, "columns": columns, "rows": rows, "adjacent": inner}
    return Walk(common | sizes | tiling, samples * tiling["chunks"], width, inner)


def _gpu_planes(device: Device, planes: int, inner: int, lanes: int) -> dict[str, int]:
    """A team takes a piece of a plane. Threads get less to do where the card would otherwise stand idle."""
    vectors, (enough, most) = ceil_div(inner, lanes), _GPU_TEAM_VECTORS
    share = ceil_div(planes * vectors, device.cores * _GPU_BLOCKS_PER_CORE * _GPU_THREADS)
    team_size = min(_GPU_TEAM, 1 << max(0, (vectors // min(enough, share)).bit_length() - 1))
    team_size = max(team_size, min(_GPU_LEAST_TEAM, 1 << vectors.bit_length() - 1))
    piece = team_size * even_part(ceil_div(vectors, team_size), min(most, max(share, enough) * 2))
    return {
        "planes": planes,
        "inner": inner,
        "team_size": team_size,
        "piece": piece * lanes,
        "pieces": ceil_div(vectors, piece),
    }


def _gpu_chunks(device: Device, tiles: int, steps: int) -> int:
    """How many blocks share a tile's `steps`: the fewest that nearly fill their last wave."""
    wave = device.cores * _GPU_BLOCKS_PER_CORE
    fewest = max(ceil_div(steps, _MOST_ROWS), min(wave // tiles, ceil_div(steps, _GPU_LEAST_ROWS)))
    candidates = range(fewest, max(fewest, min(steps // _GPU_ROWS_WORTH_A_WAVE, fewest + wave)) + 1)
    return max(
        candidates, key=lambda chunks: min(0.9, tiles * chunks / ceil_div(tiles * chunks, wave) / wave)
    )
