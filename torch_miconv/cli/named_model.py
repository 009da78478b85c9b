"""What `miconv compare` adds for a model of the zoo: its input, and its results in float64."""

import argparse
import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.cli import zoo
from torch_miconv.cli.common import UsageError, require_memory
from torch_miconv.comparison.agreement import LOST
from torch_miconv.comparison.workload import Results, Runner, Workload
from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options
from torch_miconv.support.accuracy import error_bound, relative_error
from torch_miconv.support.torch_state import tensors_in, tf32_allowed

_BATCH = {"cpu": 8, "cuda": 64}
_CHECKED_SAMPLES = 2  # of an inference batch; float64 is slow


def prepare(
    arguments: argparse.Namespace, device: torch.device, dtype: torch.dtype
) -> tuple[zoo.Network, Tensor]:
    """The stock model and its input, on the device."""
    photo = arguments.image and _open_photo(arguments.image)
    torch.manual_seed(0)
    network = zoo.load(arguments.model, arguments.pretrained)
    if photo and len(network.sample_shape) != 3:
        raise UsageError(f"{arguments.model} takes video, not an image")
    batch = arguments.batch or (1 if photo else _BATCH[device.type])
    require_memory(8 * batch * torch.Size(network.sample_shape).numel(), torch.device("cpu"))
    x = (
        network.preprocess(photo).repeat(batch, 1, 1, 1)
        if photo
        else torch.randn(batch, *network.sample_shape)
    )
    place: dict[str, Any] = {"device": device, "dtype": dtype}
    if not arguments.nchw:
        place["memory_format"] = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    _remove_randomness(network.model.train(arguments.train).to(**place))
    return network, x.to(**place)


def _open_photo(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as photo:
            return ImageOps.exif_transpose(photo).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from None


def _remove_randomness(model: nn.Module) -> None:
    """Dropout and stochastic depth would drop other values in float64."""
    for module in model.modules():
        for name in ("p", "drop_prob", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def survey(stock: nn.Module, x: Tensor, dtype: torch.dtype, channels_last: bool) -> None:
    """Runs one sample through stock, to check that the batch fits and to build its kernels side by side."""
    geometries, elements = set(), [x[0].numel()]

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
            conv: Any = module
            settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
            geometries.add(
                Problem.from_tensors(inputs[0], conv.weight, *settings).geometry._replace(n=len(x))
            )
        if not any(module.children()):
            elements.append(sum(tensor.numel() for tensor in tensors_in(output)))

    probe = copy.deepcopy(stock).eval()
    for module in probe.modules():
        module.register_forward_hook(note)
    with torch.no_grad():
        probe(x[:1])
    require_memory(
        len(x) * (8 * sum(elements) if stock.training else 4 * dtype.itemsize * max(elements)), x.device
    )
    directions = list(Direction) if stock.training else [Direction.FORWARD]
    facts, tf32 = Device.of(x.device), _uses_tf32(x.device, dtype)
    problems = (
        Problem.dense(way, g, dtype, facts, channels_last, tf32) for g in geometries for way in directions
    )
    extension.build(unit for p in problems for unit in offers(p, current_options())[0].units(p))


def _uses_tf32(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.float32 and tf32_allowed()


def in_float64(workload: Workload) -> Results:
    (x,) = workload.args
    args = ((x if workload.train else x[:_CHECKED_SAMPLES]).double(),)
    runner = Runner(dataclasses.replace(workload, args=args))
    runner.model.double()
    return runner.results()


def errors(sides: list[Results], exact: Results) -> dict[str, list[float]]:
    """Of each side's first output, and of its gradients if there are any."""
    expected = exact.outputs[0]
    found = {"output": [relative_error(side.outputs[0][: len(expected)], expected) for side in sides]}
    if exact.gradients:
        expected, *others = (torch.cat([g.flatten() for g in each.gradients]) for each in (exact, *sides))
        found["gradient"] = [relative_error(other, expected) for other in others]
    return found


def fault(stock_error: float, our_error: float, device: torch.device, dtype: torch.dtype) -> str | None:
    """By the bound for models in docs/numerics.md."""
    if not stock_error < LOST:  # as when random weights make the output underflow
        return f"Even stock's output is lost in {str(dtype).removeprefix('torch.')}. Try --pretrained."
    if not our_error <= max(error_bound(dtype, _uses_tf32(device, dtype)), 2 * stock_error):
        return "Our error against float64 is ABOVE the bound, and over twice stock's."
    return None


def top_five(output: Tensor, network: zoo.Network) -> list[str]:
    best = output[0].float().softmax(0).topk(5)
    return [
        f"{share:5.1%} {network.labels[index]}"
        for share, index in zip(*(t.tolist() for t in best), strict=True)
    ]
