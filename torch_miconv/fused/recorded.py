"""A chain's backward pass for `create_graph=True`, and for a gradient that is batched or dual."""

from typing import Any

import torch
from torch import Tensor

from torch_miconv import torch_state
from torch_miconv.autograd import Call, Convolution
from torch_miconv.fused import composite
from torch_miconv.fused.chain import Chain, Tensors
from torch_miconv.fused.compute import Forward, Wanted
from torch_miconv.layout import dense_strides


class _Convolved(torch.autograd.Function):
    """Puts a convolution's kept output back into the graph, so that it need not run again."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, weight: Tensor, sums: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, weight)
        return sums.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *Convolution.backward(ctx, gradient)[:3], None


def recorded_backward(
    call: Call | None, chain: Chain, tensors: Tensors, result: Forward, gradient: Tensor, wanted: Wanted
) -> Tensors:
    """The same gradients as compute.backward, in operators that autograd can differentiate."""
    with torch_state.without_transforms(), torch.enable_grad():
        leaves, y = _record(call, chain, tensors, result, gradient)
    sources: list[Any] = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
    again = torch.is_grad_enabled()
    gradients = iter(torch.autograd.grad(y, sources, gradient.to(y.dtype), create_graph=again))
    return Tensors._make(next(gradients) if want else None for want in wanted)


def _record(
    call: Call | None, chain: Chain, tensors: Tensors, result: Forward, like: Tensor
) -> tuple[Tensors, Tensor]:
    # No gradient depends on the value of a tensor that was not kept, so zeros stand in for it. The others
    # get aliases, or one that was computed from another would add its gradient to that one's.
    zeros = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
    present = (True, *(tensor is not None for tensor in tensors[1:7]), chain.add is not None)
    leaves = Tensors._make(
        None if not there else zeros.detach().requires_grad_() if tensor is None else tensor.view_as(tensor)
        for tensor, there in zip(tensors, present, strict=True)
    )
    z = leaves.x
    if call is not None:
        z = _Convolved.apply(call, z, leaves.weight, zeros if result.sums is None else result.sums)
    normalized, _ = composite.normalize(chain, leaves._replace(x=z))
    return leaves, composite.add_and_activate(chain, normalized, leaves.residual, _closed(result, like))


def _closed(result: Forward, like: Tensor) -> Tensor | None:
    """Where a ReLU gave zero, if that is all that was kept of it."""
    if result.mask is None:
        return None if result.y is None else result.y <= 0
    lanes = torch.arange(like.numel() // result.mask.numel(), dtype=torch.uint8, device=like.device)
    closed = (result.mask[:, None] >> lanes) & 1 == 0
    return closed.as_strided(like.shape, dense_strides(like.shape, channels_last=True))
