"""A convolution at stride 2 over an image's few channels, its ReLU, and max pooling. See pooled_stem.cu."""

from typing import NamedTuple

from torch_miconv.native import extension
from torch_miconv.problem.device import Device
from torch_miconv.problem.layout import ceil_div
from torch_miconv.solvers.merged.base import CYCLES_PER_SECOND, Group, GroupProgram, MergingSolver

_RESULTS, _SLICE_TAPS, _RESIDENT = 64, 4, 3


class _StemCycles(NamedTuple):
    """Fitted to an H200's times."""

    product: float = 0.54  # for a slice of a column
    column: float = 3  # in the epilogue, which other thread blocks' products hide
    row: float = 215
    wait: float = 900  # for a row of the image
    launch: float = 9000


_CYCLES = _StemCycles()


class StemConfig(NamedTuple):
    rows: int  # of the filter
    slices: int  # of each of those
    columns: int  # of the convolution, in a strip


def _takes(group: Group) -> bool:
    stem, pool = group[:2]
    if (len(group), stem.kind, pool.kind) != (2, "stem", "pool") or stem.is_seen:
        return False
    return stem.activation == "clipped_relu" and stem.scalars.alpha >= 0 and pool.pooling[1:3] == (3, 2)


def _layout(group: Group, device: Device, config: StemConfig) -> dict[str, int]:
    (samples, made, height, width), padding = group[1].layout[1], group[1].pooling.padding
    strips = max(1, ceil_div(width - padding, config.columns // 2 - 1))
    rows = samples * strips * height
    return {
        "made": made,
        "pooled_rows": height,
        "pooled_columns": width,
        "pool_padding": padding,
        "strips": strips,
        "rows": rows,
        "thread_blocks": min(rows, max(1, _RESIDENT * device.cores // ceil_div(made, _RESULTS))),
    }


def _seconds(group: Group, device: Device, config: StemConfig) -> float:
    layout, c = _layout(group, device, config), _CYCLES
    rows = 2 * ceil_div(layout["rows"], layout["thread_blocks"]) + 1
    sharing = ceil_div(layout["thread_blocks"] * ceil_div(layout["made"], _RESULTS), device.cores)
    products, issued = c.product * config.rows * config.slices * config.columns, c.column * config.columns
    cycles = rows * max(sharing * (max(products, issued) + c.row), products + issued + c.row, c.wait)
    return (c.launch + cycles + (config.rows + 1) // 2 * c.wait) / CYCLES_PER_SECOND


class PooledStem(MergingSolver):
    name = "pooled_stem"
    source, activations = "gpu/merged/pooled_stem.cu", ("clipped_relu",)

    def estimates(self, group: Group, device: Device) -> dict[StemConfig, float]:
        if not _takes(group):
            return {}
        rows, taps = group[0].problem.geometry.filter
        configs = map(StemConfig._make, extension.variants("gpu/merged/pooled_stem.def"))
        fitting = (config for config in configs if config[:2] == (rows, ceil_div(taps, _SLICE_TAPS)))
        return {config: _seconds(group, device, config) for config in fitting}

    def program(self, group: Group, device: Device, config: StemConfig) -> GroupProgram:
        (stem, pool), program = group, GroupProgram()
        problem, g = stem.problem, stem.problem.geometry
        program.step(
            self.unit(device, problem.dtype, "clipped_relu"),
            "_".join(map(str, (self.name, *config))),
            source=program.source(stem),
            result=program.result(pool),
            channels=g.c,
            filter=g.filter,
            padding=g.pad_low,
            image=g.input,
            convolved=g.output,
            image_strides=problem.first_strides,
            weight_strides=problem.second_strides,
            **program.layer("stem", stem),
            **_layout(group, device, config),
        )
        return program
