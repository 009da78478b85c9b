"""Whole model families, fused. Float64 keeps the bounds tight over several optimiser steps."""

import copy
import itertools

import pytest
import timm
import torch
import torchvision
import torchvision.models.feature_extraction
from networks import FAMILIES, assert_same_state, is_fused, lively, operators, seeded, train_step
from reference import assert_close, reference, relative_error

import torch_miconv as mc

ACTIVATIONS = ("relu", "hardtanh", "silu", "gelu", "sigmoid", "hardswish", "hardsigmoid", "leaky_relu")


def activations_after_ours(names):
    pairs = itertools.pairwise(names)
    return [
        b for a, b in pairs if a.startswith("miconv::") and b.removeprefix("aten::").startswith(ACTIVATIONS)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_stock(device, family):
    stock = lively(FAMILIES[family]()).to(device, torch.float64)
    model = mc.fuse(copy.deepcopy(stock))
    x = torch.randn(4, 3, 32, 32, device=device, dtype=torch.float64)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3, momentum=0.9) for each in (model, stock)]
    for _ in range(3):
        assert_close(train_step(model, x, optimizers[0]), train_step(stock, x, optimizers[1]), 1e-7)
    assert_same_state(model, stock, 1e-7)
    with torch.no_grad():
        assert_close(model.eval()(x), stock.eval()(x), 1e-7)
        for training in (False, True):
            assert is_fused(model.train(training), x)
            assert not activations_after_ours(operators(model, x))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("family", ["resnet", "mobilenet_v3", "unet"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inference_in_float32_is_as_accurate_as_stock(device, family, layout, freeze):
    stock = lively(FAMILIES[family]()).to(device).eval()
    x = torch.randn(2, 3, 32, 32, device=device)
    with torch.no_grad():
        exact, plain = reference(stock, x), stock(x)
        model = mc.fuse(stock.to(memory_format=layout), freeze=freeze)
        assert_close(
            model(x.contiguous(memory_format=layout)), exact, max(1e-5, 2 * relative_error(plain, exact))
        )


def test_training_under_autocast_is_as_accurate_as_stock(device):
    stock = lively(FAMILIES["resnet"]()).to(device)
    model, x = mc.fuse(copy.deepcopy(stock)), torch.randn(4, 3, 32, 32, device=device)
    exact = reference(stock, x)
    with torch.autocast(device, torch.bfloat16):
        y, plain = model(x), stock(x)
    y.sum().backward()
    assert y.dtype == plain.dtype
    assert_close(y, exact, 2 * relative_error(plain, exact))
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def hugging_face_resnet50():
    transformers = pytest.importorskip("transformers")
    return transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.resnet50(width_per_group=1),
        lambda: timm.create_model("resnet50", channels=(4,) * 4),
        hugging_face_resnet50,
    ],
    ids=["torchvision", "timm", "transformers"],
)
def test_resnet50_has_every_add_fused(device, make):
    model, x = mc.fuse(make().to(device)), torch.randn(2, 3, 8, 8, device=device)
    for training in (False, True):
        names = operators(seeded, model.train(training), x)
        assert not {"aten::add", "aten::add_", "aten::relu", "aten::relu_", "aten::batch_norm"} & set(names)
        assert mc.report(model).startswith(
            "53 of 53 convolutions converted; fused: 53 of 53 norms, 16 adds, 49 activations"
        )


def test_the_pooling_after_a_stem_is_ours(device):
    model = mc.fuse(FAMILIES["resnet"]().to(device, memory_format=torch.channels_last))
    names = operators(train_step, model, torch.randn(2, 3, 16, 16, device=device))
    assert {name for name in names if "max_pool" in name} == {"miconv::max_pool", "miconv::max_pool_gradient"}


def test_frozen_batch_norms_of_a_detection_backbone_are_fused(device):
    body = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    stock = lively(torchvision.models._utils.IntermediateLayerGetter(body, {"layer1": "a"})).to(device)
    model, x = mc.fuse(copy.deepcopy(stock)), torch.randn(1, 3, 16, 16, device=device)
    assert_close(model(x)["a"], reference(stock, x)["a"])
    assert not {"aten::mul", "aten::add", "aten::add_", "aten::relu_"} & set(operators(model, x))
    with torch.autocast(device, torch.bfloat16):
        assert model(x)["a"].dtype == stock(x)["a"].dtype


def test_torchvision_extracts_features_from_a_fused_model():
    stock = lively(FAMILIES["resnet"]()).double().eval()
    x, extract = torch.randn(1, 3, 16, 16).double(), torchvision.models.feature_extraction
    results = [
        extract.create_feature_extractor(m, ["layer1"])(x) for m in (mc.fuse(copy.deepcopy(stock)), stock)
    ]
    assert_close(results[0]["layer1"], results[1]["layer1"])
