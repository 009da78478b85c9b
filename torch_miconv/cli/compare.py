"""`miconv compare`: one model on stock PyTorch and on torch_miconv, side by side."""

import argparse
import collections
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_miconv.cli import zoo
from torch_miconv.cli.common import (
    UsageError,
    add_device,
    open_device,
    positive,
    require_memory,
    stock_at_its_best,
)
from torch_miconv.native import extension
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.rewrite.conversion import convert
from torch_miconv.rewrite.fusing import fuse
from torch_miconv.selection import dispatch
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options
from torch_miconv.support import text
from torch_miconv.support.accuracy import error_bound, relative_error
from torch_miconv.support.torch_state import tensors_in, tf32_allowed

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
_BATCH = {"cpu": 8, "cuda": 64}
_TIMING_SECONDS, _LEAST_ROUNDS = 3.0, 5
_LOST = 0.5  # an error this large leaves no signal, as when random weights make the output underflow
_CHECKED_SAMPLES = 2  # of an inference batch; float64 is slow


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("compare", help="run a model on stock PyTorch and on torch_miconv")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", help="a torchvision or timm name, such as resnet50 or resnet18.a1_in1k")
    add_device(parser)
    add("--dtype", type=_dtype_name, choices=_DTYPES, help="default: float32 on the CPU, bfloat16 on a GPU")
    add("--batch", type=positive, help="default: 8 on the CPU, 64 on a GPU, 1 with --image")
    add("--train", action="store_true", help="forward and backward, with a 16-bit dtype under autocast")
    add("--pretrained", action="store_true", help="download the weights")
    add("--image", type=Path, help="a photo as the input; with --pretrained, also show the top five")
    add("--nchw", action="store_true", help="leave both sides channels-first")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--convert-only", action="store_true", help="swap the convolutions, and fuse nothing")
    how("--freeze", action="store_true", help="fuse with freeze=True, for inference")


def _dtype_name(name: str) -> str:
    name = name.lower().removeprefix("torch.")
    return next((full for full, short in _DTYPES.items() if name == short), name)


def _open_photo(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as photo:
            return ImageOps.exif_transpose(photo).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from None


def _remove_randomness(model: nn.Module) -> None:
    """Dropout and stochastic depth would drop other values on each side."""
    for module in model.modules():
        for name in ("p", "drop_prob", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def _step(model: nn.Module, x: Tensor, autocast: torch.dtype | None) -> Tensor:
    model.zero_grad()
    with (
        torch.set_grad_enabled(model.training),
        torch.autocast(x.device.type, autocast, autocast is not None),
    ):
        output = tensors_in(model(x))[0]
    if model.training:
        output.float().square().mean().backward()
    return output.detach()


def _gradients(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def _survey(stock: nn.Module, x: Tensor, dtype: torch.dtype, channels_last: bool) -> None:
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
    _step(probe, x[:1], None)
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


def _median_seconds(steps: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The sides take turns, so that drift falls on both alike."""

    def once(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    while len(rounds) <= _LEAST_ROUNDS or sum(map(sum, rounds[1:])) < _TIMING_SECONDS:
        rounds.append([once(step) for step in steps])
    return [statistics.median(side) for side in zip(*rounds[1:], strict=True)]


def _top_five(output: Tensor, network: zoo.Network) -> list[str]:
    best = output[0].float().softmax(0).topk(5)
    return [
        f"{share:5.1%} {network.labels[index]}"
        for share, index in zip(*(t.tolist() for t in best), strict=True)
    ]


def _prepare(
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


def _error_row(name: str, results: Iterable[Tensor], expected: Tensor) -> tuple[list[str], list[float]]:
    errors = [relative_error(result[: len(expected)], expected) for result in results]
    return [f"{name} error against float64", *(f"{error:.1e}" for error in errors)], errors


def _describe(arguments: argparse.Namespace, network: zoo.Network, x: Tensor, dtype_name: str) -> str:
    weights = "pretrained" if arguments.pretrained else "random"
    work = "forward and backward" if arguments.train else "inference"
    return (
        f"{arguments.model} ({network.source}, {weights} weights): {work}, {'x'.join(map(str, x.shape))}, "
        f"{dtype_name}, channels-{'first' if arguments.nchw else 'last'}, on {Device.of(x.device)}"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.freeze and arguments.train:
        raise UsageError("--freeze is for inference, and cannot go with --train")
    device = open_device(arguments.device)
    dtype_name = arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    dtype = getattr(torch, dtype_name)
    autocast = dtype if arguments.train and dtype.itemsize == 2 else None
    network, x = _prepare(arguments, device, torch.float32 if autocast else dtype)
    print(_describe(arguments, network, x, dtype_name), flush=True)
    stock, ours, exact = network.model, copy.deepcopy(network.model), copy.deepcopy(network.model).double()
    _survey(stock, x, dtype, not arguments.nchw)
    ours = convert(ours) if arguments.convert_only else fuse(ours, freeze=arguments.freeze)
    steps = [functools.partial(_step, model, x, autocast) for model in (stock, ours)]
    try:
        expected = _step(exact, (x if arguments.train else x[:_CHECKED_SAMPLES]).double(), None)
        with stock_at_its_best(), dispatch.watch() as selections:
            outputs = [step() for step in steps]
            theirs, mine = _median_seconds(steps, device)
    except (torch.OutOfMemoryError, ValueError) as error:  # batch norm refuses to train on one value
        raise UsageError(f"{error}\nTry another --batch.") from None

    row, (stock_error, our_error) = _error_row("output", outputs, expected)
    times = ["time", text.duration(theirs), f"{text.duration(mine)} ({theirs / mine:.2f}x)"]
    rows = [["", "stock eager", "torch_miconv"], times, row]
    if arguments.train:
        rows.append(_error_row("gradient", map(_gradients, (stock, ours)), _gradients(exact))[0])
    if arguments.image and network.labels and expected.dim() == 2:
        tops = zip(*(_top_five(output, network) for output in outputs), strict=True)
        rows += [[f"top {rank}", *pair] for rank, pair in enumerate(tops, 1)]
    print(f"\n{text.table(rows)}\n")
    agree = our_error <= max(error_bound(dtype, _uses_tf32(device, dtype)), 2 * stock_error)
    difference = relative_error(outputs[1], outputs[0])
    if stock_error < _LOST:
        print(
            f"The outputs {'agree' if agree else 'DISAGREE'}: they differ by {difference:.1e} of their size."
        )
    else:
        print(f"The outputs cannot be compared: stock's is lost in {dtype_name}. Try --pretrained.")
    used = collections.Counter(selection.choice.solver.name for selection in selections).most_common()
    print("Solvers (distinct problems):", ", ".join(f"{name} ({count})" for name, count in used) or "none")
    return 0 if agree and stock_error < _LOST else 1
