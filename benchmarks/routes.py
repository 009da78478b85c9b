"""The ways to run a model, stock and ours, each made into a step and checked against a wider dtype."""

import argparse
import contextlib
import copy
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_miconv as mc
from torch_miconv.support.accuracy import relative_error
from torch_miconv.support.torch_state import tensors_in

RUNTIMES = ("onnxruntime", "openvino")  # for float32 inference on the CPU
STOCK = ("eager", "contiguous", "compiled", *RUNTIMES)
OURS = ("converted", "unmodified", "fused", "frozen", "tuned", "fused-compiled", "backend")
COMPILED = ("compiled", "fused-compiled", "backend")
AS_SHIPPED = ("contiguous", "unmodified", *RUNTIMES)  # these keep the layout of the model's library
INFERENCE_ONLY = (*RUNTIMES, "frozen")
LEARNING_CALLS = 4  # after which a route compiles no more, and ours repeat their launches
CHECKED_SAMPLES = 4  # in inference, where samples are independent

Step = Callable[[], Tensor]


class Route(NamedTuple):
    name: str
    step: Step
    errors: list[float]  # of the output and, in training, of the gradients


def condition(model: nn.Module, x: Tensor) -> None:
    """Make random weights behave like trained ones, so that comparing results means something."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # its mask depends on the dtype
            module.p = 0.0
    for norm in norms:
        norm.momentum = 1.0
        if norm.affine:  # with most ReLUs open, rounding errors do not grow from layer to layer
            nn.init.constant_(norm.weight, 0.5), nn.init.constant_(norm.bias, 0.5)
    if norms:
        with torch.no_grad():
            model.train()(x[:CHECKED_SAMPLES])
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def exported(model: nn.Module, x: Tensor) -> bytes:
    return torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto.SerializeToString()


def onnx_session(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next route
    session = onnxruntime.InferenceSession(exported(model, x), settings, ["CPUExecutionProvider"])
    return lambda _: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def openvino_request(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    sys.modules["openvino_telemetry"] = None  # so that OpenVINO takes its stub, which sends nothing
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(core.read_model(exported(model, x)), "CPU", settings).create_infer_request()
    return lambda _: torch.from_numpy(request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0])


def rewritten(name: str, model: nn.Module, x: Tensor, train: bool) -> Callable[[Tensor], Tensor]:
    if name in RUNTIMES:
        return (onnx_session if name == "onnxruntime" else openvino_request)(model, x)
    if name == "converted":
        return mc.convert(model)
    if name in ("unmodified", "fused", "frozen", "tuned", "fused-compiled"):
        mc.fuse(model, freeze=name in ("unmodified", "frozen", "tuned") and not train)
    if name == "backend":
        from torch_miconv.rewrite.backend import compile_graph  # what "miconv" names, once installed

        return torch.compile(model, backend=compile_graph, dynamic=False)
    return torch.compile(model, dynamic=False) if name.endswith("compiled") else model


def make_step(
    model: Callable[[Tensor], Tensor], x: Tensor, train: bool, autocast: torch.dtype | None
) -> Step:
    def first_output() -> Tensor:
        y = model(x)
        return y if isinstance(y, Tensor) else next(iter(tensors_in(y)))

    def infer() -> Tensor:
        with torch.no_grad():
            return first_output()

    def forward_and_backward() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            y = first_output()
            loss = nn.functional.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.int64))
        loss.backward()
        return y

    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    return forward_and_backward if train else infer


def results(step: Step, model: nn.Module, train: bool) -> list[Tensor]:
    torch.manual_seed(0)  # for stochastic depth
    y = step().detach()
    if not train:
        return [y[:CHECKED_SAMPLES]]
    return [y, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]


def channels_last(tensor: Tensor) -> Tensor:
    """By the tensor's own rank, since a video model has both 2-D and 3-D layers."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.preserve_format)
    return tensor.to(memory_format=layout)


def prepare(arguments: argparse.Namespace) -> list[Route]:
    train, device = arguments.train, arguments.device
    dtype = getattr(torch, arguments.dtype.replace("tf32", "float32"))
    original = arguments.network.to(device)
    x = torch.randn(max(arguments.batch, 2), *arguments.shape, device=device)
    torch.backends.cudnn.allow_tf32 = False
    condition(original, x)
    x = x[: arguments.batch]
    original.train(train)
    if not train:
        original, x = original.to(dtype), x.to(dtype)

    wide = torch.float64 if arguments.dtype == "float32" else torch.float32
    exact = copy.deepcopy(original).to(wide)
    expected = results(
        make_step(exact, (x if train else x[:CHECKED_SAMPLES]).to(wide), train, None), exact, train
    )
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = arguments.dtype == "tf32"
    torch.backends.cudnn.benchmark = True
    # Not by mc.options, which would also move a backward pass off the thread where users have it.
    os.environ.update(MICONV_FIND="heuristic", MICONV_SOLVERS="")

    routes = []
    for name in arguments.routes:
        model, own_x = copy.deepcopy(original), x
        if arguments.layout == "channels_last" and name not in AS_SHIPPED:
            own_x = channels_last(x)
            for parameter in model.parameters():
                parameter.data = channels_last(parameter.data)
        if name in COMPILED and not train:  # filling a cache, such as YOLO's anchors, would break the graph
            make_step(model, own_x, False, None)()
        run = rewritten(name, model, own_x, train)
        step = make_step(run, own_x, train, dtype if dtype.itemsize == 2 else None)
        if name == "tuned":
            step = mc.options(find="search")(step)
        with compiler_settings(name, train):
            for _ in range(LEARNING_CALLS * (name in OURS + COMPILED)):
                step()
            found = results(step, model, train)
        routes.append(Route(name, step, list(map(relative_error, found, expected))))
    return routes


def compiler_settings(name: str, train: bool) -> contextlib.AbstractContextManager[object]:
    if name not in COMPILED:
        return contextlib.nullcontext()
    from torch._inductor import config

    return config.patch(freezing=not train, fallback_random=True)
