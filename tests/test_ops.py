"""The operators under torch.ops.miconv."""

import copy

import pytest
import torch
from networks import assert_same_state, lively
from reference import assert_close, in_float64, reference
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torch_miconv as mc
from torch_miconv.chain.encoding import encode

miconv = torch.ops.miconv
LAYOUTS = [torch.contiguous_format, torch.channels_last]
BLOCKS = {
    "conv": lambda: mc.Conv2d(8, 8, 3, 2, 1, groups=2),
    "transposed": lambda: mc.ConvTranspose2d(8, 4, 3, 2, 1, 1),
    "same": lambda: mc.Conv2d(8, 1, 2, padding="same", bias=False),
    "training": lambda: mc.FusedConv(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), "relu"),
    "inference": lambda: mc.FusedConv(nn.ConvTranspose2d(8, 8, 1), nn.BatchNorm2d(8).eval(), "silu"),
    "add_after": lambda: mc.FusedConv(nn.Conv2d(8, 8, 1), None, "relu", add_after_activation=True),
    "norm_alone": lambda: mc.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU6())),
}


class Calls(TorchDispatchMode):
    """Keeps each call of one of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "miconv":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def step(block, x):
    y = block(x, x.cos()) if isinstance(block, mc.FusedConv) else block(x)
    y.square().sum().backward()
    return y


def calls_of(name, device, layout=torch.contiguous_format, shape=(2, 8, 4, 5)):
    x = torch.randn(shape, device=device).to(memory_format=layout).requires_grad_()
    block = lively(BLOCKS[name]()).to(device)
    with Calls() as mode:
        step(block, x)
    return mode.calls


def leaves(args, differentiable):
    def leaf(tensor):
        return tensor.detach().requires_grad_(differentiable and tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, args)


@pytest.mark.parametrize("name", BLOCKS)
def test_operators_compute_what_eager_mode_does(device, name):
    block = lively(BLOCKS[name]()).to(device)
    eager, x = copy.deepcopy(block), torch.randn(2, 8, 4, 5, device=device)
    with Calls() as mode:
        y = step(block, x)
    assert mode.calls
    assert_close(y, step(eager, x))
    assert_same_state(block, eager, 1e-5)


@pytest.mark.parametrize("name", ["conv", "training", "inference"])
def test_opcheck(device, name):
    for operator, args in calls_of(name, device, torch.channels_last):
        if name != "inference" or "stage" in operator.name():
            torch.library.opcheck(operator, leaves(args, operator is not miconv.stage_backward.default))


def test_opcheck_on_the_operators_that_decompose(device):
    x, weight, scale = (
        torch.randn(s, device=device, requires_grad=True) for s in ((2, 4, 5), (4, 4, 2), (4,))
    )
    settings = ([1], None, [1], 1, None)
    torch.library.opcheck(miconv.convolution, (x, weight, scale, *settings))
    chain = ("training", "before", "elu", 1.0, 1.0, 1e-5, 0.5, 1.0, 1.0)
    torch.library.opcheck(
        miconv.fused, (x, weight, None, scale, None, None, None, x.detach(), *chain, *settings)
    )


def test_opcheck_on_a_chain_of_two_stages(device):
    x, weight, alpha = (
        torch.randn(s, device=device, requires_grad=True) for s in ((2, 4, 5), (4, 4, 1), (4,))
    )
    settings = {"stride": 1, "padding": "same", "dilation": 1, "groups": 1, "output_padding": None}
    prelu = ("PReLU", {"mode": "leaky_relu", "alpha": alpha})
    arguments = encode(
        (x, [("BatchNormTraining", {"eps": 0.1}), prelu, ("Conv", {"weight": weight, **settings})])
    )
    torch.library.opcheck(miconv.chain, arguments)
    y, statistics = miconv.chain(*arguments)
    normalized = nn.functional.batch_norm(x.double(), None, None, training=True, eps=0.1)
    assert_close(y, torch.conv1d(normalized.prelu(alpha.double()), weight.double()))
    assert_close(statistics[0], x.double().mean((0, 2)))
    with pytest.raises(ValueError, match="unknown op 'Serpent', perhaps of a later release"):
        miconv.chain(*encode((x, [("Serpent", {})])))
    with pytest.raises(ValueError, match="2 tensors, 3 integers and 1 reals do not fill"):
        miconv.chain(arguments[0], arguments[1][1:], *arguments[2:])


@pytest.mark.parametrize("norm", ["training", "inference"])
def test_the_operators_of_a_fixed_record_give_gradients(device, norm):
    """As a stored graph of forward and backward holds them."""
    x, residual, dy = torch.randn(3, 2, 4, 5, 5, device=device)
    weight, (bias, scale, shift, *given) = (
        torch.randn(4, 4, 1, 1, device=device),
        torch.rand(5, 4, device=device) + 0.5,
    )
    given = given if norm == "inference" else (None, None)
    record = (bias, scale, shift, *given, residual, norm, "before", "elu", 0.5, 2.0, 0.1, 0.7, 1.0, 1.0)
    wanted, resolved = (
        [True, False, False, True, True, False, False, True],
        ([5, 5], [1, 1], [0, 0], [1, 1], 1),
    )
    y, sums, *statistics = miconv.fused_forward(x, weight, *record, wanted, False, *resolved, False)
    gradients = miconv.fused_backward(dy, sums, *record, wanted, None, None, (*statistics, None)[0], False)
    leaves = [t.double().requires_grad_() for t in (torch.conv2d(x, weight), scale, shift, residual)]
    z, given = 0.5 * leaves[0] + bias[:, None, None], map(in_float64, given)
    z = nn.functional.batch_norm(z, *given, *leaves[1:3], norm == "training", eps=0.1)
    exact = nn.functional.elu(z + 2 * leaves[3], 0.7)
    for result, expected in zip(
        (y, *gradients), (exact, *torch.autograd.grad(exact, leaves, dy.double())), strict=True
    ):
        assert_close(result, expected)


@pytest.mark.parametrize("shape", [(2, 8, 4, 5), (3, 8, 1, 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BLOCKS)
def test_fakes_have_the_real_strides(device, name, layout, shape):
    for operator, args in calls_of(name, device, layout, shape):
        args = leaves(args, False)
        with FakeTensorMode() as mode:
            fakes = operator(*tree_map_only(torch.Tensor, mode.from_tensor, args))
        described = [
            [(t.shape, t.stride(), t.dtype) for t in tree_leaves(r)] for r in (fakes, operator(*args))
        ]
        assert described[0] == described[1], operator


@pytest.mark.parametrize("name", ["conv", "transposed", "training"])
def test_second_derivatives_pass_through_the_operators(device, name):
    block, x = (
        lively(BLOCKS[name]()).to(device, torch.float64),
        torch.randn(2, 8, 3, 3, device=device).double(),
    )
    stock = mc.revert(copy.deepcopy(block))

    def penalize(model):
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model(leaf).sin().sum(), leaf, create_graph=True)
        gradient.square().sum().backward()

    with Calls():
        penalize(block)
    penalize(stock)
    assert_same_state(block, stock, 1e-10)


def test_operators_follow_autocast(device):
    x, weight, settings = (
        torch.randn(1, 2, 5, device=device),
        torch.randn(2, 2, 3, device=device),
        ([1], [0], [1], 1, None),
    )
    with torch.autocast(device, torch.bfloat16):
        y = miconv.convolution(x, weight, None, *settings)
        assert miconv.convolution(x.double(), weight.double(), None, *settings).dtype == torch.float64
    assert y.dtype == torch.bfloat16
    assert_close(y, reference(torch.conv1d, x.bfloat16(), weight.bfloat16()))


@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_the_flop_counter_agrees_with_stock(rewrite):
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2))
    totals = []
    for model in (rewrite(copy.deepcopy(stock)), stock):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 3, 8, 8)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize("name", ["conv", "training"])
def test_a_misshapen_tensor_never_reaches_a_kernel(device, name):
    for operator, args in calls_of(name, device, torch.channels_last):
        flat, structure = tree_flatten(leaves(args, False))
        for index, tensor in enumerate(flat):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1] > 1:
                with pytest.raises(RuntimeError, match=r"miconv::|expected"):
                    operator(*structure.unflatten([*flat[:index], tensor[..., :1], *flat[index + 1 :]]))


@pytest.mark.parametrize(
    "resolved",
    [([9], [1], [0], [1], 1), ([3], [0], [0], [1], 1), ([3], [1], [-1], [1], 1), ([3], [1], [0], [1], 0)],
)
def test_sizes_that_belong_to_no_convolution_are_refused(resolved):
    with pytest.raises(RuntimeError, match="are not operands of"):
        miconv.conv_forward(torch.randn(1, 2, 5), torch.randn(2, 2, 3), *resolved, False, None)
