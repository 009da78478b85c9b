"""The CPU's kernels for an inverted residual block, and for a gate with the 1×1 layer behind it."""

import copy

import pytest
import torch
from merged_layers import (
    CASES,
    Inverted,
    all_tensors,
    case,
    merged_results,
    normed,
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

BLOCKS = [name for name in CASES if not name.startswith(("perceptron", "seam", "projected", "stem"))]


def offered(model, x, solver="inverted_residual"):
    for given, launches, results in recordings(model, x, card=Device.of(x.device)):
        tensors = all_tensors(given, launches)
        yield from (
            (each, tensors) for each in merging.mergers(launches, results) if each.solver.name == solver
        )


@pytest.mark.parametrize("stride", [1, 2])
def test_the_last_bands_of_tall_images_are_cut_up(stride):
    model, x = prepared(Inverted(8, 40, 8, stride=stride), 2, (67, 9), torch.float32, "cpu")
    errors = [
        worst_error(merger._replace(device=merger.device._replace(cores=3)), BandConfig(rows), tensors)
        for merger, tensors in offered(model, x)
        for rows in (33, 100)  # the first leaves a band of one row, and so parts with none
    ]
    assert len(errors) == 4 and all(error <= 16 for error in errors), errors


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("name", BLOCKS)
def test_any_band_agrees_with_the_separate_layers(name, cores):
    errors = [
        worst_error(
            merger._replace(device=merger.device._replace(cores=cores)), BandConfig(rows, by_rows), tensors
        )
        for merger, tensors in offered(*case(name, torch.float32, "cpu"))
        for rows in (1, 2, 5, 100)
        for by_rows in (True, False)
    ]
    assert len(errors) == 16  # with the third layer or the mean, and without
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
        assert ("pointwise_pair" in mc.report(model)) == excites
        for each in (model, exact):
            each.layers[0][0].weight.mul_(-0.5), each.layers[1][1].running_mean.add_(1)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("name", [name for name in BLOCKS if name.startswith("excited")])
def test_a_gate_reaches_its_own_sample_in_any_box_and_chunk(name, samples):
    make, _, pixels = CASES[name]
    [(merger, tensors)] = offered(*prepared(make(), samples, pixels, torch.float32, "cpu"), "pointwise_pair")
    for box, chunk in ((5, 32), (48, 4096), (1000, 48)):
        chunk = min(chunk, merger.group[1].problem.geometry.c)
        assert worst_error(merger, merger.config._replace(box=box, chunk=chunk), tensors) <= 16


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("channels", "size", "padding"), [(3, 3, 1), (1, 5, 4), (3, 4, 0), (2, 1, 0)])
def test_a_stem_begins_a_block_in_either_layout(channels, size, padding, last):
    block = Inverted(channels, 40, 16)
    block.layers[0] = normed(channels, 40, nn.ReLU6, size, stride=2, padding=padding)
    model, x = prepared(block, 2, (17, 30), torch.float32, "cpu")
    layout = torch.channels_last if last else torch.contiguous_format
    errors = [
        worst_error(merger, BandConfig(rows), tensors)
        for merger, tensors in offered(model.to(memory_format=layout), x.contiguous(memory_format=layout))
        for rows in (2, 100)
    ]
    assert len(errors) >= 2  # a contiguous result keeps the last layer out
    assert all(error <= 16 for error in errors), errors
