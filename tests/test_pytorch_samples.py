"""The samples and error inputs with which PyTorch tests its own convolutions."""

import importlib
import re

import pytest
import torch
from reference import DTYPES, assert_close, in_float64

import torch_miconv as mc

FUNCTIONS = mc.functional.__all__
MODULES = [name for name in mc.__all__ if name.startswith("Conv")]


def internal(name):
    """Imported late, which takes seconds."""
    return importlib.import_module(f"torch.testing._internal.{name}")


def op_info(name):
    return next(
        op for op in internal("common_methods_invocations").op_db if op.name == f"nn.functional.{name}"
    )


def check_with_gradients(result, leaves, expected, exact_leaves):
    assert_close(result, expected)
    gradient = torch.randn_like(result)
    ours = torch.autograd.grad(result, leaves, gradient)
    for got, wanted in zip(ours, torch.autograd.grad(expected, exact_leaves, gradient.double()), strict=True):
        assert_close(got, wanted)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_op_samples(device, name, dtype):
    info = op_info(name)
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        arguments = [sample.input, *sample.args]
        exact = [in_float64(argument) for argument in arguments]
        result = getattr(mc.functional, name)(*arguments, **sample.kwargs)
        assert result.dtype == dtype
        leaves, exact_leaves = ([t for t in group if torch.is_tensor(t)] for group in (arguments, exact))
        check_with_gradients(result, leaves, info(*exact, **sample.kwargs), exact_leaves)


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d"])
def test_op_error_inputs(device, name):
    errors = list(op_info(name).error_inputs(device))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=re.compile(error.error_regex)):
            getattr(mc.functional, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODULES)
def test_module_samples(device, name):
    stock = getattr(torch.nn, name)
    info = next(info for info in internal("common_modules").module_db if info.module_cls is stock)
    samples = info.module_inputs_func(info, device, torch.float32, requires_grad=True, training=True)
    assert samples
    for sample in samples:
        args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
        ours, exact = (
            getattr(mc, name)(*args, **kwargs).to(device),
            stock(*args, **kwargs).to(device).double(),
        )
        exact.load_state_dict(ours.state_dict())
        (x,) = sample.forward_input.args
        exact_x = in_float64(x)
        check_with_gradients(ours(x), [x, *ours.parameters()], exact(exact_x), [exact_x, *exact.parameters()])
