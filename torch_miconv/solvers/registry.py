"""Every solver. One name may have a class for each device type."""

from typing import Any

from torch_miconv.native.extension import BINDING, Unit
from torch_miconv.passes.frame import pass_units
from torch_miconv.problem.device import Device
from torch_miconv.solvers.base import Solver
from torch_miconv.solvers.cpu.amx import Amx
from torch_miconv.solvers.cpu.depthwise import CpuDepthwise, CpuGrouped
from torch_miconv.solvers.cpu.igemm import Igemm
from torch_miconv.solvers.cpu.overlap_add import OverlapAdd
from torch_miconv.solvers.cpu.planar import Planar
from torch_miconv.solvers.cpu.pointwise import Pointwise
from torch_miconv.solvers.cpu.winograd import Winograd
from torch_miconv.solvers.gpu.depthwise import Depthwise
from torch_miconv.solvers.gpu.depthwise_mma import DepthwiseMma
from torch_miconv.solvers.gpu.depthwise_sm90 import DepthwiseSm90
from torch_miconv.solvers.gpu.grouped import Grouped
from torch_miconv.solvers.gpu.halo.solver import Halo
from torch_miconv.solvers.gpu.igemm_mma import IgemmMma
from torch_miconv.solvers.gpu.igemm_sm90 import IgemmSm90
from torch_miconv.solvers.gpu.igemm_tiled import IgemmTiled
from torch_miconv.solvers.gpu.igemm_triton import IgemmTriton
from torch_miconv.solvers.gpu.long_stride import LongStride
from torch_miconv.solvers.gpu.pointwise import HopperPointwise, PortablePointwise
from torch_miconv.solvers.gpu.stem import Stem
from torch_miconv.solvers.gpu.thin import Thin
from torch_miconv.solvers.merged.cpu_gated import CpuGatedPointwise
from torch_miconv.solvers.merged.cpu_inverted import CpuInvertedResidual
from torch_miconv.solvers.merged.gram import GramNorm
from torch_miconv.solvers.merged.inverted import InvertedResidual
from torch_miconv.solvers.merged.pair import PointwisePair
from torch_miconv.solvers.merged.pooled_stem import PooledStem
from torch_miconv.solvers.merged.prologue import HaloPrologue
from torch_miconv.solvers.merged.sum import PointwiseSum
from torch_miconv.solvers.naive import Naive
from torch_miconv.solvers.stock import Stock

SOLVERS: tuple[Solver[Any], ...] = (
    Naive(),
    Pointwise(),
    Igemm(),
    Stock(),
    Winograd(),
    CpuDepthwise(),
    CpuGrouped(),
    Planar(),
    OverlapAdd(),
    Amx(),
    HopperPointwise(),
    IgemmSm90(),
    Halo(),
    Thin(),
    Stem(),
    LongStride(),
    Grouped(),
    Depthwise(),
    DepthwiseSm90(),
    DepthwiseMma(),
    IgemmMma(),
    IgemmTiled(),
    PortablePointwise(),
    IgemmTriton(),
    CpuInvertedResidual(),
    InvertedResidual(),
    CpuGatedPointwise(),
    PointwisePair(),
    PointwiseSum(),
    PooledStem(),
    GramNorm(),
    HaloPrologue(),
)


def solver_names() -> tuple[str, ...]:
    """The name of every registered solver."""
    return tuple(dict.fromkeys(solver.name for solver in SOLVERS))


def solvers_for(device: Device) -> dict[str, Solver[Any]]:
    """One solver of each name: the one made for this device, where there is one."""
    return {solver.name: solver for solver in SOLVERS} | {
        solver.name: solver for solver in SOLVERS if solver.serves(device)
    }


def units_for(device: Device) -> list[Unit]:
    """Every library that may be loaded on this device."""
    units = (unit for solver in SOLVERS if solver.serves(device) for unit in solver.units(device))
    return list(dict.fromkeys([BINDING, *units, *pass_units(device)]))
