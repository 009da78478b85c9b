"""`miconv compare`: one model on stock PyTorch and on torch_miconv, side by side."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch

from torch_miconv.cli import named_model, own_model
from torch_miconv.cli.common import UsageError, add_device, open_device, positive
from torch_miconv.comparison.comparing import describe, measure, workload_of
from torch_miconv.comparison.result import Comparison
from torch_miconv.comparison.workload import Results, Workload
from torch_miconv.rewrite.conversion import convert
from torch_miconv.rewrite.fusing import fuse

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
_FOR_NAMED_MODELS = ("batch", "pretrained", "image", "nchw")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("compare", help="run a model on stock PyTorch and on torch_miconv")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "model",
        help="a torchvision or timm name, such as resnet50; or package.module:function, "
        "for a function that returns (model, inputs)",
    )
    add_device(parser)
    add("--dtype", type=_dtype_name, choices=_DTYPES, help="default: float32 on the CPU, bfloat16 on a GPU")
    add("--batch", type=positive, help="default: 8 on the CPU, 64 on a GPU, 1 with --image")
    add("--train", action="store_true", help="forward and backward, with a 16-bit dtype under autocast")
    add("--pretrained", action="store_true", help="download the weights")
    add("--image", type=Path, help="a photo as the input; with --pretrained, also show the top five")
    add("--nchw", action="store_true", help="leave both sides channels-first")
    add("--compile", action="store_true", help="also time torch.compile, with and without our backend")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--convert-only", action="store_true", help="swap the convolutions, and fuse nothing")
    how("--freeze", action="store_true", help="fuse with freeze=True, for inference")


def _dtype_name(name: str) -> str:
    name = name.lower().removeprefix("torch.")
    return next((full for full, short in _DTYPES.items() if name == short), name)


def run(arguments: argparse.Namespace) -> int:
    if arguments.freeze and arguments.train:
        raise UsageError("--freeze is for inference, and cannot go with --train")
    return _run_own(arguments) if ":" in arguments.model else _run_named(arguments)


def _run_own(arguments: argparse.Namespace) -> int:
    for flag in _FOR_NAMED_MODELS:
        if getattr(arguments, flag):
            raise UsageError(
                f"--{flag} is for a model of torchvision or timm; your function sets that itself"
            )
    device = arguments.device and open_device(arguments.device)
    stored, autocast = _dtypes(arguments.dtype, arguments.train) if arguments.dtype else (None, None)
    workload = own_model.load(arguments.model, arguments.train, device, stored)
    return _show(_measure(arguments, workload, autocast, describe_as=None)[0], [])


def _run_named(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.device)
    dtype, autocast = _dtypes(
        arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16"), arguments.train
    )
    network, x = named_model.prepare(arguments, device, dtype)
    named_model.survey(network.model, x, autocast or dtype, not arguments.nchw)
    workload = workload_of(network.model, (x,), None, arguments.train)
    weights, layout = (
        "pretrained" if arguments.pretrained else "random",
        "first" if arguments.nchw else "last",
    )
    name = f"{arguments.model} ({network.source}, {weights} weights, channels-{layout})"
    try:
        exact = named_model.in_float64(workload)
        comparison, sides = _measure(arguments, workload, autocast, describe_as=name)
    except (torch.OutOfMemoryError, ValueError) as error:  # batch norm refuses to train on one value
        raise UsageError(f"{error}\nTry another --batch.") from None
    errors = named_model.errors(sides, exact)
    rows = [[f"{kind} error against float64", *(f"{e:.1e}" for e in found)] for kind, found in errors.items()]
    if arguments.image and network.labels and exact.outputs[0].dim() == 2:
        tops = zip(*(named_model.top_five(side.outputs[0], network) for side in sides), strict=True)
        rows += [[f"top {rank}", *cells] for rank, cells in enumerate(tops, 1)]
    status = _show(comparison, rows)
    if fault := named_model.fault(errors["output"][0], errors["output"][1], device, autocast or dtype):
        print(fault)
    return 1 if fault else status


def _dtypes(name: str, train: bool) -> tuple[torch.dtype, torch.dtype | None]:
    """That of the weights and inputs, and that of autocast."""
    dtype = getattr(torch, name)
    return (torch.float32, dtype) if train and dtype.itemsize == 2 else (dtype, None)


def _measure(
    arguments: argparse.Namespace, workload: Workload, autocast: torch.dtype | None, describe_as: str | None
) -> tuple[Comparison, list[Results]]:
    rewrite = convert if arguments.convert_only else functools.partial(fuse, freeze=arguments.freeze)
    with torch.autocast("cuda" if workload.gpus() else "cpu", autocast, autocast is not None):
        print(describe(workload, describe_as), flush=True)
        comparison, results = measure(workload, rewrite, arguments.compile)
    return comparison, list(results.values())


def _show(comparison: Comparison, more_rows: list[list[str]]) -> int:
    print(f"\n{comparison.findings(more_rows)}")
    used = ", ".join(f"{name} ({count})" for name, count in comparison.solvers.items())
    print(f"Solvers (distinct problems): {used or 'none'}")
    backend_is_wrong = comparison.backend and comparison.backend.agrees is False
    return 0 if comparison.agrees and not backend_is_wrong else 1
