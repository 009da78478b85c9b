"""Which configs suit a GEMM on `mma.sync`, and how long each takes. The rates were fitted on an H100 SXM."""

import math

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.gpu import common
from torch_miconv.solvers.gpu.mma.gemm import MOST_TERMS, MmaConfig, MmaGemm, variants

_LEAST_BYTES_PER_SPLIT = 256


def _blocks(tasks: int, room: int, across: int, phases: int) -> int:
    """Where it adds few rounds, a thread block keeps to one set of channels, and meets each phase in turn."""
    if tasks <= room:
        return tasks
    even = across * next((n for n in range(room // across, 0, -1) if math.gcd(n, phases) == 1), 0)
    if even and ceil_div(tasks, even) <= 1.04 * ceil_div(tasks, room):
        return even
    return room if phases == 1 else tasks


def estimates(gemm: MmaGemm, problem: Problem) -> dict[MmaConfig, float]:
    """The seconds of each config that copies as the GEMM's operands allow."""
    (rows, columns, depth), cores, size = gemm.sizes(), problem.device.cores, problem.dtype.itemsize
    weights = gemm.direction is Direction.BACKWARD_WEIGHTS
    memory, found = common.memory_seconds(problem), {}
    for v in variants():
        if v.copy != gemm.run * size:
            continue
        tiles = ceil_div(rows, v.tile_m) * ceil_div(columns, v.tile_n) * gemm.phases * gemm.g.groups
        left = gemm.left_over(tiles, cores)
        steps = ceil_div(depth * size, v.line)
        step = v.line * (v.tile_m * v.tile_n + 40 * (v.tile_m + v.tile_n) * 16 / v.copy) / 5e12
        store = v.tile_m * v.tile_n * 5e-11
        part_bytes = left * v.tile_m * v.tile_n * 4
        most = min(depth * size // _LEAST_BYTES_PER_SPLIT, common.PARTIAL_SUMS_BYTES // max(part_bytes, 1))
        least = ceil_div(depth, MOST_TERMS)
        counts = {1, *(blocks * cores // left for blocks in range(1, v.blocks + 1))} if left else {1}
        for splits in {max(min(max(count, least), most), 1) if left else 1 for count in counts}:
            busy = (tiles - left) // cores * (steps * step + store)
            busy += ceil_div(left * splits, cores) * (ceil_div(steps, splits) * step + store)
            joining = (splits > 1) * (3e-6 + splits * (part_bytes / 3e12 if weights else 0.6e-6))
            seconds = common.LAUNCH_SECONDS + common.overlapped(busy, memory) + joining
            tasks, across = tiles + left * (splits - 1), ceil_div(columns, v.tile_n) * gemm.g.groups
            blocks = tasks if weights else _blocks(tasks, v.blocks * cores, across, gemm.phases)
            for count in {blocks, tasks} if gemm.phases > 1 else {blocks}:
                found[MmaConfig(v.tile_m, v.tile_n, v.line, v.copy, splits, count)] = seconds
    return found
