"""A stage with a norm over the channels. Its kernels are channels-last, whatever its result is."""

from torch import Tensor

from torch_miconv.chain.inputs import epilogue_of, full_size, kernel_name
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.native.launch_graph import run
from torch_miconv.passes import pixel_norm
from torch_miconv.passes.copying import laid_out
from torch_miconv.passes.frame import Frame
from torch_miconv.problem.epilogue import Epilogue


def _described(stage: Stage, tensors: Tensors, x: Tensor) -> tuple[tuple[Frame, str, Epilogue], list[Tensor]]:
    if x.dim() < 3 or x.shape[1] > pixel_norm.MOST_CHANNELS or stage.add:
        raise RuntimeError(f"no fused kernel takes {', '.join(stage.ops)} on {list(x.shape)}")
    epilogue, inputs = epilogue_of(stage, tensors, x.shape, x, False, ("scale", "shift"))
    return (Frame.of(x, True), stage.settings["kind"], epilogue), inputs


def forward(stage: Stage, tensors: Tensors) -> list[Tensor]:
    described, inputs = _described(stage, tensors, tensors["x"])
    made = run(pixel_norm.forward_launch(*described), (laid_out(tensors["x"], True), *inputs), stage.scalars)
    return [laid_out(y, stage.channels_last) for y in made]


def backward(stage: Stage, saved: Tensors, gradient: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    described, inputs = _described(stage, saved, gradient)
    dy = laid_out(gradient, True)
    given = (dy, full_size("input", saved["x"], dy.shape, dy, True), *inputs)
    found = run(pixel_norm.backward_launch(*described, tuple(map(kernel_name, names))), given, stage.scalars)
    return [
        laid_out(t, stage.channels_last) if name == "x" else t for name, t in zip(names, found, strict=True)
    ]
