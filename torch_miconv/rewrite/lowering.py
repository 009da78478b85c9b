"""Replacing each chain of a graph by one call of the fused kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_miconv.checks import autocast_dtype
from torch_miconv.epilogue import Scalars
from torch_miconv.fused.chain import Chain, ConvSettings, Nonlinearity, Running, Tensors
from torch_miconv.fused.function import run_chain
from torch_miconv.layout import suggests_channels_last
from torch_miconv.rewrite.matcher import Match


class Block(NamedTuple):
    """What is fixed about a chain."""

    conv: ConvSettings | None
    chain: Chain
    ranks: tuple[int, ...] | None  # of the inputs that the norm accepts
    residual_first: bool  # the model wrote `residual + ...`
    adds_in_place: bool


def run_fused(block: Block, tensors: Tensors, running: Running | None) -> Tensor:
    conv, chain, ranks, residual_first, in_place = block
    x, residual = tensors.x, tensors.residual
    if ranks and x.dim() not in ranks:
        raise ValueError(f"expected {' or '.join(f'{rank}D' for rank in ranks)} input (got {x.dim()}D input)")
    if chain.add is None:
        return run_chain(conv, chain, tensors, running)[0]
    if not isinstance(residual, Tensor):
        residual = torch.scalar_tensor(residual, dtype=torch.float64)  # type: ignore[arg-type]
        return run_chain(conv, chain, tensors._replace(residual=residual), running)[0]
    y = run_chain(conv, chain, tensors, running)[0]
    # A sum takes its first operand's memory format and, in place, its dtype too.
    if residual_first and y.stride() != residual.stride() and y.shape == residual.shape:
        channels_last = torch.channels_last if y.dim() == 4 else torch.channels_last_3d
        wanted = suggests_channels_last(residual.shape, residual.stride())
        y = y.contiguous(memory_format=channels_last if wanted else torch.contiguous_format)
    if in_place:
        dtype = residual.dtype if residual_first else autocast_dtype(x) if conv else x.dtype
        return y if y.dtype is dtype else y.to(dtype)
    return y


def lower(match: Match) -> None:
    """Turn the chain's last node into the fused call, and erase the others."""
    conv, norm, add = match.conv, match.norm, match.add
    head = conv or norm
    assert head is not None
    tensors = Tensors(head.input, residual=match.residual)
    if conv:
        tensors = tensors._replace(weight=conv.weight, bias=conv.bias)
    kind: Any = None
    running = None
    if norm:
        kind = "training" if norm.training else "inference"
        tensors = tensors._replace(scale=norm.weight, shift=norm.bias)
        if not norm.training:
            tensors = tensors._replace(mean=norm.running_mean, variance=norm.running_var)
        elif norm.running_mean is not None:
            running = Running(norm.running_mean, norm.running_var, norm.batches, norm.momentum)
    mode, *parameters = match.activation.nonlinearity if match.activation else Nonlinearity()
    place: Any = add and ("after" if match.add_after else "before")
    block = Block(
        conv.settings if conv else None,
        Chain(kind, place, mode, Scalars(1.0, 1.0, norm.eps if norm else 0.0, *parameters)),
        match.ranks,
        match.residual_first,
        add is not None and add.in_place,
    )
    *interior, last = match.nodes
    last.op, last.target, last.args, last.kwargs = "call_function", run_fused, (block, tensors, running), {}
    for node in reversed(interior):
        last.graph.erase_node(node)
