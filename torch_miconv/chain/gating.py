"""Two convolutions of one tap on images of one pixel, as one launch. It records nothing for autograd."""

from typing import Any

from torch import Tensor

from torch_miconv.chain.autograd import run_stage
from torch_miconv.chain.op import Chain
from torch_miconv.conv.checks import autocast_dtype, runs_eagerly
from torch_miconv.native.launch_graph import run
from torch_miconv.passes.frame import Frame
from torch_miconv.passes.gate import GateLayer, gate_launch, has_gate_kernel


def run_gate(x: Any, first: Chain, second: Chain) -> Tensor:
    """Each chain is a Conv with plain settings and an Activation."""
    convs, activations = ([chain[at][1] for chain in (first, second)] for at in range(2))
    if runs_eagerly(x, x) and _fits(x, convs):
        layers = [
            GateLayer(len(conv["weight"]), conv["bias"] is not None, activation["mode"])
            for conv, activation in zip(convs, activations, strict=True)
        ]
        if has_gate_kernel(frame := Frame.of(x, False), *layers):
            tensors = (conv[name] for conv in convs for name in ("weight", "bias") if conv[name] is not None)
            scalars = (each.get(name, 1.0) for each in activations for name in ("alpha", "beta", "gamma"))
            return run(gate_launch(frame, *layers), (x, *tensors), tuple(scalars))[0]
    return run_stage(run_stage(x, first)[0], second)[0]


def _fits(x: Tensor, convs: list[Any]) -> bool:
    if x.dim() < 3 or autocast_dtype(x) is not x.dtype:
        return False
    pixel, channels = (1,) * (x.dim() - 2), x.shape[1]
    expected = [(x, (len(x), channels, *pixel))]
    for conv in convs:
        weight, bias = conv["weight"], conv["bias"]
        if not runs_eagerly(x, weight, bias) or not weight.dim():
            return False
        expected += [
            (weight, (len(weight), channels, *pixel)),
            *[(bias, (len(weight),))] * (bias is not None),
        ]
        channels = len(weight)
    return all(
        (each.shape, each.dtype, each.device) == (shape, x.dtype, x.device) and each.is_contiguous()
        for each, shape in expected
    )
