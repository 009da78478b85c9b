import copy
import pickle

import pytest
import torch
from reference import assert_close, reference
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torch_miconv as mc


class Initialised(nn.Conv2d):
    def reset_parameters(self):
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2)))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_each_convolution_converts_and_reverts(device, kind, axes):
    name = f"{kind}{axes}d"
    conv = getattr(nn, name)(2, 4, 3).to(device)
    x = torch.randn(2, 2, *[4] * axes, device=device)
    expected = reference(conv, x)
    assert mc.convert(conv) is conv
    assert type(conv) is getattr(mc, name)
    assert_close(conv(x), expected)
    assert type(mc.revert(conv)) is getattr(nn, name)


def test_parameters_hooks_and_keys_stay():
    model = network()
    parameters, keys, seen = list(model.parameters()), list(model.state_dict()), []
    model[0].register_forward_hook(lambda module, args, y: seen.append(y.shape))
    mc.convert(mc.convert(model))(torch.randn(1, 3, 5, 5))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert seen == [(1, 4, 3, 3)]


def test_a_subclass_is_converted_unless_it_overrides_forward():
    model = mc.convert(nn.Sequential(Initialised(2, 2, 1), Doubled(2, 2, 1)))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each[0], Initialised) and isinstance(each[0], mc.Conv2d)
        assert type(each[1]) is Doubled
    assert "Doubled overrides forward" in mc.report(model)
    assert type(mc.revert(model)[0]) is Initialised


def test_a_lazy_convolution_becomes_ours():
    conv = mc.convert(nn.LazyConv2d(4, 3))
    assert conv(torch.randn(1, 2, 5, 5)).shape == (1, 4, 3, 3)
    assert type(conv) is mc.Conv2d


def test_a_parametrized_convolution_converts_alone():
    stock = parametrizations.weight_norm(nn.Conv2d(2, 4, 3))
    conv, x = mc.convert(copy.deepcopy(stock)), torch.randn(1, 2, 5, 5)
    assert isinstance(conv, mc.Conv2d) and not isinstance(stock, mc.Conv2d)
    assert_close(conv(x), reference(stock, x))
    parametrize.remove_parametrizations(conv, "weight")
    assert type(conv) is mc.Conv2d


@pytest.mark.parametrize("exclude", [["1"], "1.1", iter(["1.1"])])
def test_exclude_leaves_a_subtree_stock(exclude):
    model = mc.convert(mc.convert(network()), exclude=exclude)
    assert (type(model[0]), type(model[1][1])) == (mc.Conv2d, nn.ConvTranspose2d)
    assert "1 of 2 convolutions" in mc.report(model)
    assert "excluded" in mc.report(model)


def test_bad_arguments_change_nothing():
    model = network()
    with pytest.raises(ValueError, match=r"no module named '1\.2'; did you mean"):
        mc.convert(model, exclude=["1.2"])
    with pytest.raises(TypeError, match="names of modules"):
        mc.convert(model, exclude=[model[0]])
    assert type(model[0]) is nn.Conv2d
    for function in (mc.convert, mc.revert, mc.report):
        with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got OrderedDict"):
            function(model.state_dict())
