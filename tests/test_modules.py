import pytest
import torch
from reference import assert_close, in_float64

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
