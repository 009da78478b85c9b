"""An implicit GEMM that Triton compiles, for the matrix units that no kernel of ours reaches."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.native.program import Launch
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.architectures import architecture_of
from torch_miconv.problem.epilogue import CHANNEL_VECTORS, INPUTS, Scalars, pixel_stride
from torch_miconv.problem.layout import Sizes, ceil_div, dense_strides, is_dense
from torch_miconv.solvers.base import Solver
from torch_miconv.solvers.gpu import common, igemm_mma

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32))
_VECTOR_BYTES = 16
_MOST_STAGES = 3  # a fourth would leave room for only one thread block on a multiprocessor
_FEW_CHANNELS = 8
_MOST_STEPS_PER_SPLIT = 1024  # longer sums lose too much in float32
_SUMS_AT_ONCE = 2048  # that a thread block adds up
# Rough: matrix units against the ordinary ones, and a step's loads in multiply-adds.
_MATRIX_SPEEDUP, _FMAS_PER_LOAD = 8, 6


class TritonConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    splits: int


class KernelCall(NamedTuple):
    """A kernel of triton_kernels/gemm.py, with its arguments but for the tensors and run-time scalars."""

    name: str
    blocks: int
    arguments: dict[str, Any]


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _uses_tf32(problem: Problem) -> bool:
    return problem.tf32 and "tf32" in architecture_of(problem.device).matrix_types


def _on_matrix_units(problem: Problem) -> bool:
    precision = "tf32" if _uses_tf32(problem) else str(problem.dtype).removeprefix("torch.")
    return precision in architecture_of(problem.device).matrix_types


def _summed(problem: Problem) -> int:
    g = problem.geometry
    return (g.k if problem.direction is Direction.BACKWARD_DATA else g.c) // g.groups


def _several_taps(problem: Problem) -> bool:
    """Whether one tap's channels would leave most of a step empty."""
    return _summed(problem) <= _FEW_CHANNELS and problem.geometry.taps > 1


def _gemm(problem: Problem, tile_k: int) -> tuple[int, int, int, int]:
    """Rows, columns and steps of one GEMM, and how many such GEMMs there are."""
    g = problem.geometry
    c, k, pixels = g.c // g.groups, g.k // g.groups, g.n * math.prod(g.output)
    taps, terms = (1, g.taps * _summed(problem)) if _several_taps(problem) else (g.taps, _summed(problem))
    steps = taps * ceil_div(terms, tile_k)
    if problem.direction is Direction.FORWARD:
        return pixels, k, steps, g.groups
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return k, g.taps * c, ceil_div(pixels, tile_k), g.groups
    phases, cells = math.prod(g.stride), g.n * math.prod(map(ceil_div, g.input, g.stride))
    return cells, c, ceil_div(steps, phases), g.groups * phases


def _tiles(problem: Problem, tile_m: int, tile_n: int) -> int:
    rows, columns, _, gemms = _gemm(problem, 1)
    return ceil_div(rows, tile_m) * ceil_div(columns, tile_n) * gemms


def _repacked(problem: Problem) -> list[bool]:
    """Which operands the kernels cannot read in place."""
    operands = zip(problem.shapes, (problem.first_strides, problem.second_strides), strict=False)
    return [
        not (problem.aligned and is_dense(sizes, strides, channels_last=True)) for sizes, strides in operands
    ]


@functools.lru_cache(16)
def _estimates(problem: Problem) -> dict[TritonConfig, float]:
    g, cores = problem.geometry, problem.device.cores
    weights = problem.direction is Direction.BACKWARD_WEIGHTS
    speedup = _MATRIX_SPEEDUP if _on_matrix_units(problem) else 1
    summed = 32 if _several_taps(problem) else _summed(problem)
    deepest = 128 // problem.dtype.itemsize if speedup > 1 else 16
    tile_k = deepest if weights else next((depth for depth in (16, 32) if summed <= depth < deepest), deepest)
    steps = _gemm(problem, tile_k)[2]
    most_splits = max(min(steps // 4, common.PARTIAL_SUMS_BYTES // (4 * math.prod(g.w_shape))), 1)
    memory, found = common.memory_seconds(problem) * (1 + any(_repacked(problem))), {}
    for tile_m, tile_n in _TILES:
        tiles = _tiles(problem, tile_m, tile_n)
        step = tile_k * (tile_m * tile_n / speedup + (tile_m + tile_n) * _FMAS_PER_LOAD)
        wanted = (max(waves * cores // tiles, ceil_div(steps, _MOST_STEPS_PER_SPLIT)) for waves in (2, 4))
        for splits in {min(count, most_splits) for count in wanted} if weights else (1,):
            busy = (
                ceil_div(tiles * splits, cores)
                * (ceil_div(steps, splits) + 2)
                * step
                / common.FMAS_PER_CORE_SECOND
            )
            adding = weights * 8 * splits * math.prod(g.w_shape) / common.MEMORY_BYTES_PER_SECOND
            found[TritonConfig(tile_m, tile_n, tile_k, splits)] = (
                common.LAUNCH_SECONDS + common.overlapped(busy, memory) + adding
            )
    return found


def _batch_and_axes(problem: Problem) -> tuple[int, int]:
    """A plain 1×1 convolution needs no axes: each pixel counts as an image, unless the store needs them."""
    g = problem.geometry
    plain = g.taps == 1 and max(g.stride) == 1 and not any(g.pad_low) and g.input == g.output
    by_sample = problem.epilogue.per_sample or problem.epilogue.needs_finish(g.n)
    if plain and not by_sample and (problem.channels_last or problem.direction is Direction.BACKWARD_WEIGHTS):
        return g.n * math.prod(g.input), 0
    return g.n, len(g.input)


def kernel_calls(problem: Problem, config: TritonConfig) -> list[KernelCall]:
    g, card = problem.geometry.in_3d(), architecture_of(problem.device)
    (tile_m, tile_n, tile_k, splits), (n, axes) = config, _batch_and_axes(problem)
    c, k, vector = g.c // g.groups, g.k // g.groups, _VECTOR_BYTES // problem.dtype.itemsize
    vector = 1 if c % vector or k % vector else vector
    stage_bytes = (tile_m + tile_n) * tile_k * problem.dtype.itemsize
    arguments = {
        **{"n": n, "c_vectors": c // vector, "k_vectors": k // vector, "groups": g.groups},
        **_per_axis(
            input=g.input,
            filter=g.filter,
            output=g.output,
            stride=g.stride,
            dilation=g.dilation,
            pad=g.pad_low,
        ),
        **{"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k, "AXES": axes, "VECTOR": vector},
        "PRECISION": "tf32" if _uses_tf32(problem) else "ieee",
        "num_warps": max(tile_m * tile_n // 64 // card.wave_size, 4),  # at most 64 sums to a thread
        "num_stages": 2
        if problem.device.vendor == "amd"
        else min(1024 * card.shared_kib // stage_bytes, _MOST_STAGES),
    }
    blocks = _tiles(problem, tile_m, tile_n) * splits
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        count, at_once = math.prod(g.w_shape), 32 if splits > 16 else 4
        tile = _SUMS_AT_ONCE // at_once
        adding = {"count": count, "splits": splits, "taps": g.taps, "c": c}
        adding |= {"CHANNELS_LAST": problem.channels_last, "TILE": tile, "SPLITS_AT_ONCE": at_once}
        return [
            KernelCall("igemm_triton_weights", blocks, arguments | {"splits": splits}),
            KernelCall("igemm_triton_add_splits", ceil_div(count, tile), adding),
        ]
    backward = problem.direction is Direction.BACKWARD_DATA
    periods = tuple(u // math.gcd(u, d) if backward else 1 for u, d in zip(g.stride, g.dilation, strict=True))
    arguments |= _per_axis(period=periods) | {"BACKWARD": backward, "CHANNELS_LAST": problem.channels_last}
    arguments["SEVERAL_TAPS"] = _several_taps(problem)
    return [KernelCall("igemm_triton", blocks, arguments | _epilogue_arguments(problem))]


def _epilogue_arguments(problem: Problem) -> dict[str, Any]:
    epilogue, sizes = problem.epilogue, problem.shapes[2]
    found: dict[str, Any] = {
        "second_scale": float(epilogue.second_residual_scale),
        "PER_SAMPLE": sum(1 << i for i, name in enumerate(CHANNEL_VECTORS) if name in epilogue.per_sample),
    }
    for name in ("add", "second_add", "activation", "second_activation"):
        found[name.upper()] = getattr(epilogue, name) or "none"
    for name in INPUTS[-3:]:
        steps: Sequence[int | None] = (None, None, None)
        if strides := getattr(epilogue, f"{name}_strides"):
            steps = (*strides[:2], pixel_stride(name, sizes, strides))
        found |= zip((f"{name}_n", f"{name}_c", f"{name}_pixel"), steps, strict=True)
    return found


def _per_axis(**values: Sizes) -> dict[str, int]:
    return {
        f"{name}_{axis}": size
        for name, sizes in values.items()
        for axis, size in zip("dhw", sizes, strict=True)
    }


def _bind(call: KernelCall) -> Callable[..., object]:
    from torch_miconv.solvers.gpu.triton_kernels import gemm

    return functools.partial(getattr(gemm, call.name)[(call.blocks,)], **call.arguments)


class IgemmTriton(Solver[TritonConfig]):
    name = "igemm_triton"
    device_types = ("cuda",)

    def refusal(self, problem: Problem) -> str | None:
        if problem.device.type != "cuda":
            return f"runs on cuda, not on {problem.device.type}"
        if not _installed():
            return "needs Triton (`pip install triton`)"
        if not architecture_of(problem.device).matrix_types:
            return (
                f"needs matrix units that Triton supports, and knows of none on {problem.device.architecture}"
            )
        if problem.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"has no kernel for {problem.dtype}"
        if (
            not all(0 < math.prod(shape) < 2**31 for shape in problem.shapes)
            or _tiles(problem, 64, 32) >= 2**30
        ):
            return "needs tensors that are not empty, with fewer than 2^31 elements"
        return common.index_refusal(problem)

    def tier(self, problem: Problem) -> int:
        """igemm_mma is faster, and so is igemm_tiled in a precision that no matrix unit takes."""
        return igemm_mma.has_kernels(problem.device) or not _on_matrix_units(problem)

    def primary_configs(self, problem: Problem) -> list[TritonConfig]:
        return list(_estimates(problem))

    def cost(self, problem: Problem, config: TritonConfig) -> float:
        return _estimates(problem)[config]

    def least_cost(self, problem: Problem) -> float:
        return common.LAUNCH_SECONDS + common.memory_seconds(problem)

    def workspace_bytes(self, problem: Problem, config: TritonConfig) -> int:
        copied = sum(
            math.prod(shape) for shape, copy in zip(problem.shapes, _repacked(problem), strict=False) if copy
        )
        partials = (
            config.splits * math.prod(problem.shapes[2]) * (problem.direction is Direction.BACKWARD_WEIGHTS)
        )
        return copied * problem.dtype.itemsize + 4 * partials

    def prepare(self, problem: Problem, config: TritonConfig) -> Launch:
        multiply, *adding = map(_bind, kernel_calls(problem, config))
        epilogue, shape, strides = problem.epilogue, problem.shapes[2], problem.result_strides
        copies = [
            dense_strides(sizes, True) if copy else None
            for sizes, copy in zip(problem.shapes, _repacked(problem), strict=False)
        ]
        names = epilogue.inputs
        wanted = not epilogue.destination_strides, epilogue.keep_sums, epilogue.second_activation

        def launch(inputs: tuple[Tensor, ...], scalars: tuple[float, ...] = Scalars()) -> list[Tensor]:
            if not all(tensor.untyped_storage().nbytes() for tensor in inputs):
                raise RuntimeError(
                    "The tensor has a non-zero number of elements, but its data is not allocated"
                )
            first, second = (
                t if layout is None else t.new_empty_strided(t.shape, layout).copy_(t.detach())
                for t, layout in zip(inputs, copies, strict=False)
            )
            outputs = [first.new_empty_strided(shape, strides) if want else None for want in wanted]
            with torch.cuda.device_of(first):
                if adding:
                    partials = first.new_empty((config.splits, *shape), dtype=torch.float32)
                    multiply(first, second, partials)
                    adding[0](partials, outputs[0])
                else:
                    given = dict(zip(names, inputs[2:], strict=True))
                    values = map(float, scalars[: len(Scalars._fields)])
                    multiply(first, second, *outputs, *map(given.get, INPUTS), *values)
            return [output for output in outputs if output is not None]

        return launch
