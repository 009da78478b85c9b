"""Folding inference norms into the weights of their convolutions, once."""

import torch
from torch import Tensor, fx

from torch_miconv.checks import autocast_dtype
from torch_miconv.epilogue import accumulator_dtype
from torch_miconv.rewrite.guards import Guards
from torch_miconv.rewrite.matcher import Match


def fold(match: Match, state: dict[fx.Node, Tensor], guards: Guards) -> None:
    """Give the chain a weight and bias that hold its norm, already in autocast's dtype, to be packed once."""
    conv, norm = match.conv, match.norm
    if conv is None or (norm and norm.training) or isinstance(conv.settings.groups, fx.Node):
        return
    vectors = (norm.weight, norm.bias, norm.running_mean, norm.running_var) if norm else (None,) * 4
    sources = (conv.weight, conv.bias, *vectors)
    if any(node is not None and node not in state for node in sources):  # computed at each call
        return
    weight, bias, scale, shift, mean, variance = (state.get(node) for node in sources)
    assert weight is not None
    dtype = autocast_dtype(weight)
    if type(weight.data) is not Tensor:
        return
    for node in filter(None, sources):
        guards.same(str(node.target), state[node])
        if not state[node].is_inference():
            guards.forbid(f"{node.target}._version != {state[node]._version}")
    if norm and mean is not None and variance is not None:
        factor = (variance.double() + norm.eps).rsqrt() * (1 if scale is None else scale)
        bias = ((0 if bias is None else bias) - mean.double()) * factor + (0 if shift is None else shift)
        if conv.settings.output_padding is None:
            factor = factor.view(-1, 1)
        else:  # the weight is [groups · inputs of a group, outputs of a group, *filter]
            groups = conv.settings.groups
            factor = factor.view(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
        scaled = weight * factor.view(*factor.shape, *[1] * (weight.dim() - 2))
        weight = torch.empty_strided(weight.shape, weight.stride(), dtype=dtype, device=weight.device)
        weight.copy_(scaled)
        bias = bias.to(accumulator_dtype(dtype))

    def constant(value: object) -> fx.Node:
        with match.nodes[0].graph.inserting_before(match.nodes[0]):
            return match.nodes[0].graph.create_node("placeholder", guards.name(value), name="t")

    match.conv = conv._replace(
        weight=constant(weight.to(dtype)), bias=None if bias is None else constant(bias)
    )
    match.norm, match.packed = None, constant({})
