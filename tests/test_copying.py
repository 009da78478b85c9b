"""Copies between any layouts, which must move each bit and touch nothing else."""

import itertools

import pytest
import torch
from chains import profiled, randn
from reference import DTYPES

from torch_miconv.passes.copying import copied, copy_into, laid_out
from torch_miconv.problem.layout import dense_strides, is_dense


def layouts(shape, device, dtype):
    """Pairs of a tensor and a view of it that has this shape."""
    n, c, *pixels = shape
    for last in (False, True):
        whole = randn(shape, device, dtype, last)
        yield whole, whole
        for more, start in ((16, 8), (3, 1)):
            whole = randn((n, c + more, *pixels), device, dtype, last)
            yield whole, whole[:, start : start + c]
        whole = randn((n, c, pixels[0] + 2, *pixels[1:]), device, dtype, last)
        yield whole, whole[:, :, 2:]
    whole = randn((n, pixels[0], c, *pixels[1:]), device, dtype)
    yield whole, whole.transpose(1, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 3, 7), (1, 16, 5, 1), (17, 8, 4, 6), (1, 24, 2, 8, 40), (3, 40, 3, 3, 4)], ids=str
)
def test_each_pair_of_layouts(device, shape, dtype):
    sources = [view for _, view in layouts(shape, device, dtype)]
    sources.append(sources[0][:1, :, :1].expand(shape))
    for x, (whole, destination) in itertools.product(sources, layouts(shape, device, dtype)):
        expected = whole.clone()
        expected.as_strided(shape, destination.stride(), destination.storage_offset()).copy_(x)
        copy_into(destination, x)
        assert torch.equal(whole, expected), (x.stride(), destination.stride())
    for x, last in itertools.product(sources, (False, True)):
        y = laid_out(x, last)
        assert torch.equal(y, x) and is_dense(shape, y.stride(), last)
        assert copied(x, dense_strides(shape, last)).stride() == dense_strides(shape, last)


@pytest.mark.parametrize("factors", [(2,), (1, 3), (2, 2), (2, 1, 4)], ids=str)
@pytest.mark.parametrize("channels", [3, 16])
def test_a_copy_repeats_pixels(device, channels, factors):
    shape = (2, channels, *(5, 3, 2)[: len(factors)])
    for _, x in layouts(shape, device, torch.bfloat16):
        expected = torch.nn.functional.interpolate(x.float(), scale_factor=factors).bfloat16()
        for _, destination in layouts(expected.shape, device, torch.bfloat16):
            copy_into(destination, x)
            assert torch.equal(destination, expected)


def test_only_the_cpu_copies_through_pytorch(device):
    x = randn((2, 8, 4, 6), device)
    launches, called = profiled(lambda: laid_out(x, True))
    assert (launches, "copy_" in called) == (([], True) if device == "cpu" else (["copy"], False))
