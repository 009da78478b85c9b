"""The questions that every solver answers."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

import torch

from torch_miconv.native.extension import Unit
from torch_miconv.native.program import Argument, Launch, NativeLaunch, PackedLaunch, Program, View
from torch_miconv.passes.pass_program import finishing_pass
from torch_miconv.problem import FLOAT_DTYPES, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.epilogue import CHANNEL_VECTORS, Epilogue, accumulator_dtype

# A config is a NamedTuple of integers, so that it compares, prints and can be stored as plain data.
Config = TypeVar("Config", bound=tuple)


class NoConfig(NamedTuple):
    """The config of a solver that has nothing to tune."""


class Packing(NamedTuple):
    """A launch in two parts, of which the first need run only once for a weight that does not change."""

    key: Hashable  # packings of one weight that have the same key give the same tensor
    pack: Launch  # from (weight,) to [packed weight]
    launch: NativeLaunch  # takes the packed weight as its second operand

    def bind(self, weight: torch.Tensor, packed: dict[Hashable, torch.Tensor]) -> PackedLaunch:
        """`packed` holds this weight's packed forms."""
        if self.key not in packed:
            packed[self.key] = self.pack((weight,))[0]
        return PackedLaunch(self.launch, packed[self.key])


class Solver(abc.ABC, Generic[Config]):
    name: ClassVar[str]
    device_types: ClassVar[tuple[str, ...]]
    repeatable: ClassVar[bool] = True  # the same call and config give the same bits

    def serves(self, device: Device) -> bool:
        """Whether this class is the one for the device, where several share a name."""
        return device.type in self.device_types

    def refusal(self, problem: Problem) -> str | None:
        """Why this solver cannot take the problem, or None if it can."""
        return None

    @abc.abstractmethod
    def primary_configs(self, problem: Problem) -> Sequence[Config]:
        """The configs that suit a problem which the solver takes."""

    def spare_configs(self, problem: Problem) -> Sequence[Config]:
        """Valid but unpromising configs, for when there is no primary one."""
        return ()

    def configs(self, problem: Problem) -> Sequence[Config]:
        return self.primary_configs(problem) or self.spare_configs(problem)

    @abc.abstractmethod
    def cost(self, problem: Problem, config: Config) -> float:
        """The estimated seconds of one launch. Nothing is timed."""

    def least_cost(self, problem: Problem) -> float:
        """A bound under every `cost`, far quicker to work out, which may spare a new shape the estimates."""
        return 0.0

    def tier(self, problem: Problem) -> int:
        """Estimates choose only among the solvers of the lowest tier that has any for the problem."""
        return 0

    def default_config(self, problem: Problem) -> Config:
        return min(self.configs(problem), key=functools.partial(self.cost, problem))

    def workspace_bytes(self, problem: Problem, config: Config) -> int:
        return 0

    @abc.abstractmethod
    def prepare(self, problem: Problem, config: Config) -> Launch:
        """A launch from (first operand, second operand, *epilogue inputs) to the epilogue's outputs."""

    def packing(self, problem: Problem, config: Config) -> Packing | None:
        """What `prepare` gives, with the weight's packing set apart. None if the solver packs nothing."""
        return None

    def units(self, device: Device) -> Sequence[Unit]:
        """Every library that the solver may load on this device."""
        return ()


def own_share(problem: Problem) -> Problem:
    """The problem with that part of its epilogue which a fast solver does in its own store."""
    epilogue, samples = problem.epilogue, problem.geometry.n
    if epilogue.needs_finish(samples):  # the affine map, as far as it is per channel
        vectors = CHANNEL_VECTORS[:1] if set(epilogue.per_sample) - {"statistics"} else CHANNEL_VECTORS
        kept = {name: getattr(epilogue, name) for name in vectors if name not in epilogue.per_sample}
        return dataclasses.replace(problem, epilogue=Epilogue(**kept, keep_sums=epilogue.keep_sums))
    if samples > 1 and epilogue.statistics and epilogue.per_sample:
        return dataclasses.replace(problem, epilogue=epilogue._replace(statistics=False))
    return problem


class Operands:
    """A problem's tensors, declared in a program in the order that a launch takes and returns them.

    Unless the solver does the `whole` epilogue, it sees only its own share, as `problem`. Its result may then
    be scratch, from which `finish` does the rest.
    """

    def __init__(self, program: Program, problem: Problem, whole: bool = False) -> None:
        first_shape, second_shape, result_shape = problem.shapes
        self.first = program.input(problem.dtype, first_shape, problem.first_strides)
        self.second = program.input(problem.dtype, second_shape, problem.second_strides)
        dense_result = problem.dtype, result_shape, problem.result_strides
        self.epilogue = program.epilogue(problem.epilogue, *dense_result)
        self.problem = problem if whole else own_share(problem)
        self._program, self._asked, self._rest = program, problem, dict[str, Argument]()
        if not whole and problem.epilogue.needs_finish(problem.geometry.n):
            self._rest = self.epilogue
            self.epilogue = {name: self._rest.pop(name) for name in (*self.problem.epilogue.inputs, "sums")}
            self.epilogue["result"] = program.scratch(problem.dtype, result_shape, problem.channels_last)
            self.epilogue["no_gain"] = True
        self.result = self._stored = cast(View, self.epilogue.pop("result"))
        self.x, self.w, self.y = problem.direction.by_name(self.first, self.second, self.result)

    def finish(self) -> None:
        """After the solver's steps, append the pass that does what they have left, if anything."""
        if self._rest:
            asked = self._asked
            moments = self._program.output if asked.epilogue.statistics else None
            rest, last = self._rest | {"scaled": True}, asked.channels_last
            finishing_pass(self._program, asked.device, self._stored, last, rest, moments)

    def moments(self, rows: int) -> View:
        """Declare the last output of a solver that takes `Epilogue.statistics` from its epilogue.

        It is [rows, 3, channels]. Each row covers some of the stored values of each channel, perhaps none,
        and holds their count, their mean and their summed squared deviation from that mean. Per sample,
        the rows are N equal runs, one for each. A solver that does not call this returns no such output,
        and its caller takes the statistics in a separate pass.
        """
        return self._program.output(accumulator_dtype(self.result.dtype), (rows, 3, self.result.sizes[1]))


class NativeSolver(Solver[Config]):
    """A solver whose launch is a program of kernels from csrc/."""

    takes_empty: ClassVar[bool] = False

    def refusal(self, problem: Problem) -> str | None:
        if problem.device.type not in self.device_types:
            return f"runs on {' and '.join(self.device_types)}, not on {problem.device.type}"
        if problem.dtype not in FLOAT_DTYPES:
            return f"has no kernel for {problem.dtype}"
        if not self.takes_empty and any(0 in shape for shape in problem.shapes):
            return "needs tensors that are not empty"
        return self.limits(problem)

    def limits(self, problem: Problem) -> str | None:
        """The solver's own reason to refuse a floating-point problem on its device, if any."""
        return None

    def stores_whole(self, problem: Problem) -> bool:
        """Whether it does this epilogue with no finishing pass, though that is more than its own share."""
        return False

    def keeps_config(self, problem: Problem, config: Config) -> bool:
        """Whether it plainly takes the problem with a config that it had for the same layer at a nearby size.

        A yes makes that size cheap, so work it out from no estimates. The same axes are of size one in both.
        """
        return False

    @abc.abstractmethod
    def emit(self, program: Program, operands: Operands, problem: Problem, config: Config) -> None:
        """Append the steps that compute the result."""

    def program(self, problem: Problem, config: Config) -> Program:
        program = Program()
        operands = Operands(program, problem, self.stores_whole(problem))
        self.emit(program, operands, operands.problem, config)
        operands.finish()
        return program

    def workspace_bytes(self, problem: Problem, config: Config) -> int:
        return self.program(problem, config).workspace_bytes

    def prepare(self, problem: Problem, config: Config) -> Launch:
        return self.program(problem, config).load(self.label(problem))

    def label(self, problem: Problem) -> str:
        return f"{self.name}.{problem.direction}"
