"""A stage with a norm over the channels. The CPU's kernel is channels-last, whatever its result is."""

from torch import Tensor

from torch_miconv.chain.inputs import epilogue_of, full_size, kernel_name
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.native.launch_graph import run
from torch_miconv.passes import pixel_norm
from torch_miconv.passes.copying import laid_out
from torch_miconv.passes.frame import Frame, is_channels_last
from torch_miconv.problem.epilogue import Epilogue


def _described(
    stage: Stage, tensors: Tensors, x: Tensor, backward: bool
) -> tuple[tuple[Frame, str, Epilogue], list[Tensor]]:
    if x.dim() < 3 or x.shape[1] > pixel_norm.MOST_CHANNELS or stage.add:
        raise RuntimeError(f"no fused kernel takes {', '.join(stage.ops)} on {list(x.shape)}")
    epilogue, inputs = epilogue_of(stage, tensors, x.shape, x, False, ("scale", "shift"))
    # Where the layout changes on the way, one copy serves either kernel, and this one is the faster.
    last = (
        stage.channels_last
        or is_channels_last(tensors["x"])
        or not pixel_norm.takes_planes(Frame.of(x, False), backward)
    )
    return (Frame.of(x, last), stage.settings["kind"], epilogue), inputs


def forward(stage: Stage, tensors: Tensors) -> list[Tensor]:
    described, inputs = _described(stage, tensors, tensors["x"], False)
    x = laid_out(tensors["x"], described[0].channels_last)
    made = run(pixel_norm.forward_launch(*described), (x, *inputs), stage.scalars)
    return [laid_out(y, stage.channels_last) for y in made]


def backward(stage: Stage, saved: Tensors, gradient: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    described, inputs = _described(stage, saved, gradient, True)
    dy = laid_out(gradient, last := described[0].channels_last)
    given = (dy, full_size("input", saved["x"], dy.shape, dy, last), *inputs)
    found = run(pixel_norm.backward_launch(*described, tuple(map(kernel_name, names))), given, stage.scalars)
    return [
        laid_out(t, stage.channels_last) if name == "x" else t for name, t in zip(names, found, strict=True)
    ]
