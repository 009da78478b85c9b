"""The CPU's kernel for an inverted residual block."""

import copy

import pytest
import torch
from merged_layers import (
    CASES,
    Inverted,
    all_tensors,
    case,
    merged_results,
    prepared,
    recordings,
    worst_error,
)
from reference import assert_close
from torch import nn

import torch_miconv as mc
from torch_miconv.problem.device import Device
from torch_miconv.selection import merging
from torch_miconv.solvers.merged.cpu_inverted import BandConfig

BLOCKS = [name for name in CASES if not name.startswith(("perceptron", "seam"))]


def offered(model, x):
    for given, launches, results in recordings(model, x, card=Device.of(x.device)):
        tensors = all_tensors(given, launches)
        yield from ((merger, tensors) for merger in merging.mergers(launches, results))


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("name", BLOCKS)
def test_any_band_agrees_with_the_separate_layers(name, cores):
    errors = [
        worst_error(merger._replace(device=merger.device._replace(cores=cores)), BandConfig(rows), tensors)
        for merger, tensors in offered(*case(name, torch.float32, "cpu"))
        for rows in (1, 2, 5, 100)
    ]
    assert len(errors) == 8  # with the third layer or the mean, and without
    assert all(error <= 16 for error in errors), errors


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["plain", "strided", "excited_5_strided"])
def test_a_nan_or_an_inf_reaches_what_it_does_in_separate_layers(name, poison):
    model, x = case(name, torch.float32, "cpu")
    x[0, 1, 0, -1] = poison
    found = [
        (y, tensors[at])
        for each, tensors in offered(model, x)
        for at, y in merged_results(each, tensors).items()
    ]
    assert found
    assert all(torch.equal(y.isfinite(), expected.isfinite()) for y, expected in found)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("excites", [False, True])
@torch.no_grad()
def test_a_wide_block_is_merged_unasked_and_follows_its_weights(freeze, excites):
    model, x = prepared(Inverted(16, 96, 24, 3, 2, nn.SiLU, excites), 4, (64, 70), torch.float32, "cpu")
    exact = copy.deepcopy(model).double()
    mc.fuse(model, freeze=freeze)
    for _ in range(2):
        y = model(x)
        assert torch.equal(y, model(x))
        assert_close(y, exact(x.double()), 1e-5)
        assert "inverted_residual" in mc.report(model)
        for each in (model, exact):
            each.layers[0][0].weight.mul_(-0.5), each.layers[1][1].running_mean.add_(1)
