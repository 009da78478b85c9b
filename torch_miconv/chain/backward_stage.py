"""A FusionPlan's stage of backward ops. It records nothing for autograd."""

import torch
from torch import Tensor

from torch_miconv.chain.op import Values
from torch_miconv.native.launch_graph import run
from torch_miconv.passes.frame import Frame, dense
from torch_miconv.passes.norm import Evidence, Gradients, backward_launch, statistics_launch
from torch_miconv.problem.epilogue import Epilogue, Scalars, accumulator_dtype


@torch.no_grad()
def run_backward_stage(gradient: Tensor, values: Values, channels_last: bool) -> list[Tensor | None]:
    """The gradients of x, scale, shift and the residual. `values` are those of all its ops."""
    scale, shift, x, input = map(values.get, ("scale", "shift", "x", "input"))
    output, mode = values.get("output") if input is None else None, values.get("mode", "identity")
    if not gradient.numel():
        return [None if t is None else torch.zeros_like(t) for t in (gradient, scale, shift, gradient)]
    frame, scalars = Frame.of(gradient, channels_last), Scalars.among(values)
    if output is not None and mode in ("clipped_relu", "clamp"):
        alpha, beta = torch.tensor((scalars.alpha, scalars.beta), dtype=frame.dtype, device="cpu").tolist()
        scalars = scalars._replace(alpha=alpha, beta=beta)  # the bounds as the output holds them
    dy, x, output, input = (t if t is None else dense(t, channels_last) for t in (gradient, x, output, input))
    statistics = None
    if x is not None and values["saved_mean"] is None:
        (statistics,) = run(statistics_launch(frame), (x,), scalars)
    elif x is not None:
        rows = values["saved_mean"], values["saved_invstd"]
        statistics = torch.stack(rows).to(accumulator_dtype(x.dtype))
    scale, shift = (None if vector is None else vector.contiguous() for vector in (scale, shift))
    epilogue = Epilogue(None, getattr(scale, "dtype", None), getattr(shift, "dtype", None), activation=mode)
    evidence = Evidence(x is not None, output is not None, False, x is not None, input is not None)
    joined = evidence.x and (evidence.y or evidence.input)
    wanted = Gradients(True, joined, False, scale is not None, shift is not None)
    inputs = tuple(t for t in (dy, x, output, statistics, input, scale, shift) if t is not None)
    found = wanted.named(run(backward_launch(frame, epilogue, evidence, wanted), inputs, scalars))
    return list(map(found.get, ("x", "scale", "shift", "t")))
