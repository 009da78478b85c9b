"""Which configs suit a GEMM on `mma.sync`, and how long each takes. The rates were fitted on an H100 SXM."""

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.mma.gemm import MmaConfig, MmaGemm, left_over, variants

_LEAST_BYTES_PER_SPLIT = 256
_MOST_TERMS_PER_SPLIT = 2**16  # longer sums lose too much in float32


def estimates(gemm: MmaGemm, problem: Problem) -> dict[MmaConfig, float]:
    """The seconds of each config that copies as the GEMM's operands allow."""
    (rows, columns, depth), cores, size = gemm.sizes(), problem.device.cores, problem.dtype.itemsize
    weights = gemm.direction is Direction.BACKWARD_WEIGHTS
    memory, found = common.memory_seconds(problem), {}
    for v in variants():
        if v.copy != gemm.run * size:
            continue
        tiles = ceil_div(rows, v.tile_m) * ceil_div(columns, v.tile_n) * gemm.phases * gemm.g.groups
        left = left_over(tiles, problem.device, gemm.direction)
        steps = ceil_div(depth * size, v.line)
        step = v.line * (v.tile_m * v.tile_n + 40 * (v.tile_m + v.tile_n) * 16 / v.copy) / 5e12
        store = v.tile_m * v.tile_n * 5e-11
        part_bytes = left * v.tile_m * v.tile_n * 4
        most = min(depth * size // _LEAST_BYTES_PER_SPLIT, common.PARTIAL_SUMS_BYTES // max(part_bytes, 1))
        least = ceil_div(depth, _MOST_TERMS_PER_SPLIT)
        counts = {1, *(blocks * cores // left for blocks in (1, v.blocks, 2 * v.blocks))} if left else {1}
        for splits in {max(min(max(count, least), most), 1) if left else 1 for count in counts}:
            busy = (tiles - left) // cores * (steps * step + store)
            busy += ceil_div(left * splits, cores) * (ceil_div(steps, splits) * step + store)
            joining = (splits > 1) * (3e-6 + splits * (part_bytes / 3e12 if weights else 0.6e-6))
            seconds = common.LAUNCH_SECONDS + common.overlapped(busy, memory) + joining
            found[MmaConfig(v.tile_m, v.tile_n, v.line, v.copy, splits)] = seconds
    return found
