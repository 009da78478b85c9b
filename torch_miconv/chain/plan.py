"""A FusionPlan, compiled for one kind of input."""

import collections
import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.backward_stage import run_backward_stage
from torch_miconv.chain.op import REQUIRED, Chain, Op, Values
from torch_miconv.chain.ops.add import Add
from torch_miconv.chain.ops.batch_norm import RUNNING, update_running
from torch_miconv.chain.ops.conv import Conv
from torch_miconv.chain.staging import stages
from torch_miconv.conv.checks import check_call, has_kernels
from torch_miconv.native import launch_graph
from torch_miconv.passes.frame import is_channels_last
from torch_miconv.problem import FLOAT_DTYPES
from torch_miconv.problem.epilogue import accumulator_dtype
from torch_miconv.problem.layout import Sizes, dense_strides
from torch_miconv.selection.options import current_options, options


def _kind(x: Any) -> str:
    return f"{list(x.shape)} of {x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


def _is_backward(op: Op) -> bool:
    return op.slot.endswith("backward")


def _flattens(op: Op) -> bool:
    return getattr(op, "per_activation", False)


def _check_ops(ops: Sequence[Any]) -> None:
    if not ops:
        raise ValueError("a FusionPlan needs at least one op")
    owners: dict[str, Op] = {}
    for op in ops:
        if not isinstance(op, Op):
            raise TypeError(f"a FusionPlan is made of ops such as Bias() and Add(), not of {op!r}")
        try:
            op.settings(), _flattens(op), [op.expects(name, ()) for name in op.arguments()]
        except (TypeError, ValueError) as error:
            raise type(error)(f"{op.label}: {str(error).removeprefix(f'{op.label}: ')}") from None
        if op.name is not None and not (isinstance(op.name, str) and op.name.isidentifier()):
            raise ValueError(f"{op.label}: a name prefixes keywords, so it must be an identifier")
        for keyword in map(op.keyword, op.arguments()):
            if keyword in owners:
                raise ValueError(
                    f"{op.label} takes {keyword!r}, as an earlier {owners[keyword].label} does. "
                    "Give one of them a name= to prefix its arguments."
                )
            owners[keyword] = op
    backward = next(filter(_is_backward, ops), None)
    for op in ops:
        if backward and not (_is_backward(op) or isinstance(op, Add) or getattr(op, "transposed", False)):
            raise ValueError(
                f"{op.label} works on activations, and {backward.label} on gradients. Beside the backward "
                "ops, a plan can hold only Add and a transposed Conv."
            )


class _PlannedStage:
    """Built on an example of its input."""

    def __init__(self, ops: Sequence[Op], x: Tensor) -> None:
        self.ops, self.defaults = ops, [(op, op.settings(), op.arguments()) for op in ops]
        self.shape: Sizes = tuple(x.shape)
        self.channels_last, self.flattens = is_channels_last(x), any(map(_flattens, ops))
        before = ops[0].slot == "input"
        if before:
            try:
                x = ops[0].formula(x, ops[0].settings())
            except (RuntimeError, ValueError, NotImplementedError) as error:
                raise ValueError(f"{ops[0].label}: {error}") from None
            self.shape, self.channels_last = tuple(x.shape), is_channels_last(x)
        if isinstance(conv := ops[before and len(ops) > 1], Conv):
            try:
                weight, settings = x.new_empty(conv.expects("weight", ())[0]), conv.settings().values()
                call = check_call(x.dim() - 2, x, weight, None, *settings)[0]
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"{conv.label}: {error}") from None
            self.shape, self.channels_last = call.shapes[2], call.channels_last
        for op in ops:
            op.check_shape(self.shape)
        self.results = [op.keyword(name) for op in ops for name in op.results]  # what it returns besides
        if len(ops) == 1 and _is_backward(ops[0]):  # with no activation, no residual has joined
            del self.results[2:]
        if self.results and self.shape[0] * (1 if self.flattens else math.prod(self.shape[2:])) == 1:
            norm = next(op for op in ops if op.results)
            raise ValueError(f"{norm.label}: needs more than 1 value per statistic, in {list(self.shape)}")

    @torch.no_grad()
    def rehearse(self, x: Tensor) -> Tensor:
        """Run once on made-up arguments, which builds the kernels. Any other run uses the same libraries."""
        given = {}
        for op, _, arguments in self.defaults:
            for name in (name for name, default in arguments.items() if not isinstance(default, float)):
                shape, like_x = op.expects(name, self.shape)
                strides = dense_strides(shape, like_x and self.channels_last and name != "weight")
                dtype = x.dtype if like_x else accumulator_dtype(x.dtype)
                given[op.keyword(name)] = x.new_empty_strided(shape, strides, dtype=dtype).fill_(1)
        with launch_graph.record() as recording:
            y = self.run(x, self.take(given, x))[0]
        self.launches = [
            each.launch for each in recording.launches if not isinstance(each.launch, launch_graph.Viewing)
        ]
        return y

    def take(self, given: Values, like: Tensor) -> Chain:
        """Remove the arguments of each op from `given`, and check them."""
        chain, merged = [], dict[str, Any]()
        for op, settings, arguments in self.defaults:
            chain.append((type(op).__name__, values := dict(settings)))
            for name, default in arguments.items():
                values[name] = self._checked(op, name, default, given.pop(op.keyword(name), default), like)
            merged |= values
        for op in self.ops:
            op.check(merged)
        return tuple(chain)

    def _checked(self, op: Op, name: str, default: Any, value: Any, like: Tensor) -> Any:
        what = f"{op.label}: {op.keyword(name)} must"
        if value is REQUIRED:
            raise TypeError(f"{op.label}: missing argument {op.keyword(name)!r}")
        if isinstance(default, float):
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{what} be a number, not {type(value).__name__}")
            return float(value)
        if value is None and (default is None or name in ("scale", "shift")):
            return None
        if not isinstance(value, Tensor):
            raise TypeError(f"{what} be a tensor, not {type(value).__name__}")
        shape, like_x = op.expects(name, self.shape)
        if value.shape != shape:
            raise ValueError(f"{what} have shape {list(shape)}, not {list(value.shape)}")
        if value.dtype not in (dtypes := (like.dtype,) if like_x else FLOAT_DTYPES):
            raise ValueError(f"{what} be {' or '.join(map(str, dtypes))}, not {value.dtype}")
        if value.device != like.device:
            raise ValueError(f"{what} be on {like.device}, not on {value.device}")
        return value

    def run(self, x: Tensor, chain: Chain) -> list[Any]:
        """The result, and then those that `results` names."""
        running, last = chain[0][1], self.channels_last and not self.flattens
        if self.flattens:
            x = self._flat(x)
            chain = tuple((op, {n: self._flat(its[n]) for n in its if n not in RUNNING}) for op, its in chain)
        if _is_backward(self.ops[0]):
            gradients = run_backward_stage(x, chain[0][1] | chain[-1][1], last)
            return list(map(self._unflat, gradients[: 1 + len(self.results)]))
        y, statistics = map(self._unflat, run_stage(x, chain)[:2])
        if self.flattens:
            update_running(running, statistics)
        return [y, *([None] * len(self.results) if statistics is None else statistics[:2])]

    def _flat(self, value: Any) -> Any:
        """A per-activation norm is a spatial one on [N, features], with the features in memory order."""
        if not isinstance(value, Tensor):
            return value
        channels = 1 - len(self.shape)
        return (value.movedim(channels, -1) if self.channels_last else value).flatten(channels)

    def _unflat(self, tensor: Any) -> Any:
        if tensor is None or not self.flattens:
            return tensor
        _, channels, *spatial = self.shape
        if not self.channels_last:
            return tensor.unflatten(-1, (channels, *spatial))
        return tensor.unflatten(-1, (*spatial, channels)).movedim(-1, 1 - len(self.shape))


class CompiledPlan:
    """Call it as `run(x, **arguments)`. It keeps the options that it was compiled under."""

    def __init__(self, ops: Sequence[Op], x: Tensor) -> None:
        _check_ops(ops)
        if not (isinstance(x, Tensor) and has_kernels(x) and 2 <= x.dim() <= 5):
            raise ValueError(
                f"{ops[0].label}: needs a floating-point tensor [N, C] with up to 3 more axes, "
                f"on the CPU or a GPU, not {_kind(x)}"
            )
        self._input, self._signature = _kind(x), (x.shape, x.dtype, x.device)
        self._options = current_options()
        self._stages: list[_PlannedStage] = []
        # No per-channel op can share the pass of a per-activation norm.
        alone = SimpleNamespace(slot="norm", after=())
        places = [alone if _flattens(op) and not _is_backward(op) else op for op in ops]
        with self._as_compiled(x):
            for held in stages(places):
                self._stages.append(_PlannedStage(ops[held], x))
                x = self._stages[-1].rehearse(x)
        further = [name for stage in self._stages for name in stage.results]
        self._results = collections.namedtuple("Results", ["output", *further]) if further else None

    @contextlib.contextmanager
    def _as_compiled(self, x: Tensor) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if current_options() != self._options:
                stack.enter_context(options(**self._options._asdict()))
            if torch.is_autocast_enabled(x.device.type):
                stack.enter_context(torch.autocast(x.device.type, enabled=False))
            yield

    def __call__(self, x: Tensor, /, **arguments: Any) -> Any:
        if not isinstance(x, Tensor) or (x.shape, x.dtype, x.device) != self._signature:
            label = self._stages[0].ops[0].label
            raise ValueError(f"{label}: compiled for {self._input}, but got {_kind(x)}")
        taken = [stage.take(arguments, x) for stage in self._stages]  # all, before a running statistic moves
        if arguments:
            ops = (op for stage in self._stages for op in stage.ops)
            valid = "; ".join(f"{op.label} takes {', '.join(map(op.keyword, op.arguments()))}" for op in ops)
            raise TypeError(f"no op takes the argument {next(iter(arguments))!r}: {valid}")
        further: list[Tensor | None] = []
        with self._as_compiled(x):
            for stage, values in zip(self._stages, taken, strict=True):
                x, *more = stage.run(x, values)
                further += more
        return self._results(x, *further) if self._results else x

    def __repr__(self) -> str:
        lines = [f"FusionPlan for {self._input}"]
        for stage in self._stages:
            lines.append(f"  {', '.join(op.label for op in stage.ops)} -> {list(stage.shape)}")
            for launch in stage.launches:
                label, kernels = getattr(launch, "label", "convolution"), getattr(launch, "kernels", ())
                lines.append(f"    {label}: {', '.join(kernels)}" if kernels else f"    {label}")
        return "\n".join(lines)
