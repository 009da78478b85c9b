import copy
import pickle

import pytest
import torch
from reference import assert_close, in_float64, reference

import torch_miconv as mc

NAMES = [f"Conv{kind}{axes}d" for kind in ("", "Transpose") for axes in (1, 2, 3)]


@pytest.mark.parametrize("name", NAMES)
def test_module_trains_as_its_namesake(device, name):
    modules = []
    for library in (mc, torch.nn):
        torch.manual_seed(1)
        modules.append(getattr(library, name)(4, 6, 3, stride=2, padding=1, groups=2).to(device))
    ours, stock = modules
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock = in_float64(stock)
    x = torch.randn(2, 4, *[7] * int(name[-2]), device=device, requires_grad=True)
    exact_x = in_float64(x)
    y, exact_y = ours(x), stock(exact_x)
    assert_close(y, exact_y)
    y.square().sum().backward()
    exact_y.square().sum().backward()
    for result, expected in zip((x, *ours.parameters()), (exact_x, *stock.parameters()), strict=True):
        assert_close(result.grad, expected.grad)


def twins(name, *args, **kwargs):
    ours, stock = getattr(mc, name)(*args, **kwargs), getattr(torch.nn, name)(*args, **kwargs)
    stock.load_state_dict(ours.state_dict())
    return ours, stock


@pytest.mark.parametrize("padding", [(2, 1), "same", "valid"], ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(device, mode, padding):
    ours, stock = twins(
        "Conv2d", 4, 6, (4, 2), padding=padding, dilation=(1, 3), padding_mode=mode, device=device
    )
    x = torch.randn(2, 4, 7, 8, device=device)
    assert_close(ours(x), reference(stock, x))


def test_output_size(device):
    ours, stock = twins("ConvTranspose2d", 4, 6, 3, stride=3, padding=1, device=device)
    for shape, size in (((2, 4, 5, 5), (14, 15)), ((4, 5, 5), (6, 13, 14))):
        x = torch.randn(shape, device=device)
        assert_close(ours(x, output_size=size), reference(stock, x, output_size=size))
    with pytest.raises(ValueError, match="valid sizes range"):
        ours(x, output_size=(16, 16))


def test_copies_and_pickles():
    module, x = mc.Conv1d(2, 3, 2), torch.randn(1, 2, 5)
    expected = module(x)
    for twin in (copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(twin) is mc.Conv1d
        assert torch.equal(twin(x), expected)


def test_weight_norm(device):
    ours, stock = map(torch.nn.utils.parametrizations.weight_norm, twins("Conv2d", 4, 6, 3, device=device))
    stock, x = in_float64(stock), torch.randn(2, 4, 6, 6, device=device)
    ours(x).square().sum().backward()
    stock(x.double()).square().sum().backward()
    for result, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(result.grad, expected.grad)
