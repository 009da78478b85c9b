"""A stage with a norm over the channels. The CPU's kernel is channels-last, whatever its result is."""

from torch import Tensor

from torch_miconv.chain.inputs import epilogue_of, framed_with, kernel_name
from torch_miconv.chain.staging import Stage, Tensors
from torch_miconv.native.launch_graph import run, viewed
from torch_miconv.passes import pixel_norm
from torch_miconv.passes.copying import copy_into, framed, laid_out
from torch_miconv.passes.frame import Frame, is_channels_last, is_readable, pitch_of

_VECTORS = ("scale", "shift")
_MOST_LAUNCHES = 4


def _is_last(stage: Stage, x: Tensor, backward: bool) -> bool:
    """The kernel's format. Where the layout changes on the way, channels-last is the faster."""
    if x.dim() < 3 or x.shape[1] > pixel_norm.MOST_CHANNELS or stage.add:
        raise RuntimeError(f"no fused kernel takes {', '.join(stage.ops)} on {list(x.shape)}")
    return (
        stage.channels_last
        or is_channels_last(x)
        or not pixel_norm.takes_planes(Frame.of(x, False), backward)
    )


def forward(stage: Stage, tensors: Tensors) -> list[Tensor]:
    destination = tensors.get("destination")
    if destination is not None and not (pitch_of(destination) or is_readable(destination, True)):
        _write_by_samples(stage, tensors, destination)
        return []
    frame, (x,) = framed(_is_last(stage, tensors["x"], False), x=tensors["x"])
    epilogue, inputs = epilogue_of(stage, tensors, x.shape, x, False, _VECTORS)
    made = run(
        pixel_norm.forward_launch(frame, stage.settings["kind"], epilogue), (x, *inputs), stage.scalars
    )
    return [laid_out(y, stage.channels_last) for y in made]


def _write_by_samples(stage: Stage, tensors: Tensors, destination: Tensor) -> None:
    """Some frames of a few videos take a launch for each. Any other destination takes a copy."""
    x, others = tensors["x"], {name: tensor for name, tensor in tensors.items() if name != "destination"}
    if len(x) > _MOST_LAUNCHES or not all(is_readable(place, True) for place in destination.split(1)):
        copy_into(destination, *forward(stage, others))
        return
    for sample, place in zip(x.split(1), destination.split(1), strict=True):
        forward(stage, others | {"x": viewed(x, sample), "destination": viewed(destination, place)})


def backward(stage: Stage, saved: Tensors, gradient: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    frame, (dy, x) = framed_with(gradient, _is_last(stage, saved["x"], True), x=saved["x"])
    epilogue, inputs = epilogue_of(stage, saved, dy.shape, dy, False, _VECTORS)
    launch = pixel_norm.backward_launch(
        frame, stage.settings["kind"], epilogue, tuple(map(kernel_name, names))
    )
    found = run(launch, (dy, x, *inputs), stage.scalars)
    return [
        laid_out(t, stage.channels_last) if name == "x" else t for name, t in zip(names, found, strict=True)
    ]
