"""Whole networks on real data."""

import copy
import pickle

import pytest
import torch
import torchvision
from reference import assert_close, reference
from sklearn import datasets
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import torch_miconv as mc


def test_no_aten_convolution_or_matmul_runs(device):
    model = nn.Sequential(
        mc.Conv2d(3, 16, 5, stride=2),
        mc.Conv2d(16, 16, 3, groups=16),
        mc.Conv2d(16, 32, 1),
        mc.Conv2d(32, 32, 3, groups=4, padding="same", padding_mode="circular"),
        mc.ConvTranspose2d(32, 32, 2, stride=2),
        mc.Conv2d(32, 32, 3),
    ).to(device)
    x = torch.randn(2, 3, 20, 20, device=device, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for autocast in (False, True):
            with torch.autocast(device, torch.bfloat16, autocast):
                (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            gradient.square().sum().backward()
    names = {event.name for event in profile.events()}
    banned = ("conv", "mm", "matmul", "linear", "einsum", "dot", "unfold", "im2col", "col2im")
    assert not [name for name in names if name.startswith("aten::") and any(word in name for word in banned)]
    ours = [name for name in names if name.startswith("miconv::")]
    assert {"forward", "backward_data", "backward_weights"} <= {name.rpartition(".")[2] for name in ours}
    assert not [name for name in ours if "naive" in name or "torch" in name]


def test_pretrained_network_gives_stocks_top_five(device):
    import timm
    from huggingface_hub.errors import LocalEntryNotFoundError
    from PIL import Image

    try:
        stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    except LocalEntryNotFoundError as error:  # the hub is out of reach, and its cache lacks them
        pytest.skip(f"cannot download the weights: {error}")
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    photos = [Image.fromarray(photo) for photo in datasets.load_sample_images().images]
    x = torch.stack([prepare(photo) for photo in photos]).to(device)
    with torch.no_grad():
        expected = stock(x).topk(5).indices
        for rewrite in (mc.convert, mc.fuse):
            assert torch.equal(rewrite(copy.deepcopy(stock))(x).topk(5).indices, expected)
    assert "daisy" in [timm.data.ImageNetInfo().index_to_description(index) for index in expected[1].tolist()]


def test_training_on_digits_reaches_stocks_accuracy(device):
    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    order = torch.randperm(len(labels))
    held_out, training = order[:400], order[400:]
    stock = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 10, 4), nn.Flatten()),
    ).to(device)
    accuracies = []
    for model in (mc.convert(copy.deepcopy(stock)), stock):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in training.split(64) * 8:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        accuracies.append((model(images[held_out]).argmax(1) == labels[held_out]).float().mean().item())
    assert accuracies[0] > 0.95
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.005)


def test_feature_extractor_and_fx_keep_our_kernels():
    stock, x = torchvision.models.squeezenet1_1().eval(), torch.randn(1, 3, 32, 32)
    extractor = create_feature_extractor(mc.convert(copy.deepcopy(stock)), {"features.3": "fire"})
    with mc.options(solvers="pointwise"), pytest.raises(mc.NotApplicableError):
        extractor(x)
    assert_close(extractor(x)["fire"], reference(stock.features[:4], x))
    module = nn.Sequential(mc.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), mc.ConvTranspose2d(4, 2, 2))
    assert torch.equal(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))(x), module(x))
