"""Makes an H100 stand in for the cards that get only the portable kernels: `pytest -k cuda --no-hopper`."""

from torch_miconv.solvers.gpu.depthwise_mma import DepthwiseMma
from torch_miconv.solvers.gpu.depthwise_sm90 import DepthwiseSm90
from torch_miconv.solvers.gpu.halo.solver import Halo
from torch_miconv.solvers.gpu.igemm_mma import IgemmMma
from torch_miconv.solvers.gpu.igemm_tiled import IgemmTiled
from torch_miconv.solvers.gpu.pointwise import HopperPointwise, PortablePointwise
from torch_miconv.solvers.gpu.sm90.solver import HopperSolver
from torch_miconv.solvers.merged.base import SeveralLayers


def switch_hopper_off(monkeypatch):
    for kind in (HopperSolver, Halo, DepthwiseSm90, DepthwiseMma):
        monkeypatch.setattr(kind, "refusal", lambda solver, problem: "is switched off")
    monkeypatch.setattr(IgemmMma, "tier", lambda solver, problem: 0)
    monkeypatch.setattr(HopperPointwise, "serves", lambda solver, device: False)
    monkeypatch.setattr(SeveralLayers, "serves", lambda solver, device: False)
    monkeypatch.setattr(PortablePointwise, "serves", IgemmTiled.serves)
