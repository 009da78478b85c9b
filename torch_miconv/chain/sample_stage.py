"""A stage that keeps its samples apart: a group norm, or a factor or a term for each sample."""

from torch import Tensor

from torch_miconv.chain.inputs import checked, epilogue_of, framed_with, overwritten, vector_of
from torch_miconv.chain.ops.group_norm import groups_of
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.native.launch_graph import run
from torch_miconv.passes import sample_norm
from torch_miconv.passes.copying import framed
from torch_miconv.passes.frame import Frame
from torch_miconv.passes.sample_norm import TABLE_ROWS, VECTORS, Vector
from torch_miconv.problem.epilogue import Epilogue, accumulator_dtype

Described = tuple[Frame, int, tuple[Vector, ...], Epilogue]


def _described(
    stage: Stage, tensors: Tensors, frame: Frame, x: Tensor, forward: bool
) -> tuple[Described, list[Tensor]]:
    if {"Conv", "Bias", "ChannelNorm", "BatchNormInference"}.intersection(stage.ops) or stage.training:
        raise RuntimeError(f"no fused kernel takes {', '.join(stage.ops)}")
    groups = groups_of(stage.settings, x.shape) if "GroupNorm" in stage.ops else 0
    given = {
        name: vector_of(name, tensors[name], x.shape, x.device, True) for name in VECTORS if name in tensors
    }
    vectors = tuple(Vector(name, vector.dtype, vector.dim() == 2) for name, vector in given.items())
    epilogue, inputs = epilogue_of(stage, tensors, x.shape, x, forward, ("alpha", "beta"))
    return (frame, groups, vectors, epilogue), [*given.values(), *inputs]


def _table(name: str, table: Tensor, rows: int, x: Tensor) -> Tensor:
    if table.dtype is not accumulator_dtype(x.dtype):
        raise RuntimeError(f"GroupNorm: the {name} of {x.dtype} cannot be {table.dtype}")
    return checked(name, table, (x.shape[0], rows, x.shape[1]), x.device)


def forward(stage: Stage, tensors: Tensors) -> list[Tensor]:
    frame, (x,) = framed(stage.channels_last, x=tensors["x"])
    described, inputs = _described(stage, tensors, frame, x, True)
    if "moments" in tensors:
        inputs.append(_table("moments", tensors["moments"], 2, x))
    return run(
        sample_norm.forward_launch(*described, "moments" in tensors),
        (x, *inputs),
        stage.scalars,
        overwritten(x, described[3]),
    )


def scale(stage: Stage, tensors: Tensors) -> list[Tensor]:
    """As `forward`, with no norm and no table."""
    frame, (x,) = framed(stage.channels_last, x=tensors["x"])
    (_, _, vectors, epilogue), inputs = _described(stage, tensors, frame, x, True)
    launch = sample_norm.scale_launch(frame, vectors, epilogue)
    return run(launch, (x, *inputs), stage.scalars, overwritten(x, epilogue))


def backward(stage: Stage, saved: Tensors, gradient: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    frame, (dy, x, *joining) = framed_with(
        gradient, stage.channels_last, x=saved["x"], joining=saved.get("joining")
    )
    described, inputs = _described(stage, saved, frame, x, False)
    given = (dy, x, _table("table", saved["table"], TABLE_ROWS, x), *inputs, *joining)
    return run(sample_norm.backward_launch(*described, names, "joining" in saved), given, stage.scalars)
