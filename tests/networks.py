"""The narrowest and shallowest members of common model families, and ways to compare two copies of one."""

import functools

import timm
import torch
from reference import assert_close
from timm.models import regnet as timm_regnet
from timm.models._efficientnet_builder import decode_arch_def
from torch import nn
from torchvision import models
from torchvision.models import convnext, efficientnet, mobilenetv3, regnet, resnet


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.stage(3, 4), self.stage(4, 8)])
        self.middle = self.stage(8, 16)
        self.up = nn.ModuleList([self.enlarge(16, 8), self.enlarge(8, 4)])
        self.merge = nn.ModuleList([self.stage(16, 8), self.stage(8, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def stage(self, c, k):
        return nn.Sequential(nn.Conv2d(c, k, 3, padding=1), nn.BatchNorm2d(k), nn.LeakyReLU(0.1, True))

    def enlarge(self, c, k):
        return nn.Sequential(nn.ConvTranspose2d(c, k, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(k), nn.ReLU())

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return torch.sigmoid(self.head(x))


def _shortened(model):
    """torchvision's ResNets cannot be made narrow, so they lose their wide stages."""
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(model.layer2[0].bn3.num_features, 5)
    return model


def _resnet(**arguments):
    return _shortened(resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], **arguments))


def _mobilenet_v3():
    block = functools.partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(8, 3, 8, 8, False, "RE", 1), block(8, 5, 16, 8, True, "HS", 2)]
    return models.MobileNetV3([*blocks, block(8, 3, 16, 8, True, "HS", 1)], 16, num_classes=5)


def _efficientnet():
    blocks = [efficientnet.FusedMBConvConfig(2, 3, 2, 8, 8, 2), efficientnet.MBConvConfig(2, 5, 2, 8, 8, 2)]
    return models.EfficientNet(blocks, 0.2, stochastic_depth_prob=0.5, num_classes=5)


def _timm_resnet(name, **arguments):
    return timm.create_model(name, layers=(2, 1, 1, 1), channels=(8,) * 4, num_classes=5, **arguments)


def _timm_mobile(family, *stages, **arguments):
    blocks = decode_arch_def([[stage] for stage in stages])
    return family(blocks, num_classes=5, stem_size=8, num_features=16, **arguments)


FAMILIES = {
    "resnet": lambda: _resnet(width_per_group=4),
    "resnext": lambda: _resnet(groups=4, width_per_group=2),
    "mobilenet_v2": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
    "mobilenet_v3": _mobilenet_v3,
    "efficientnet": _efficientnet,
    "regnet": lambda: models.RegNet(regnet.BlockParams([2, 1], [8, 16], [4, 4], [1, 1], [2, 2], 0.25), 5, 8),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, 2, drop_rate=0.2, num_classes=5),
    "convnext": lambda: models.ConvNeXt(
        [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 2)], 0.5, 0.5, 5
    ),
    "timm_resnet": lambda: _timm_resnet("resnet50"),
    "timm_resnet_drop_path": lambda: _timm_resnet("resnet50d", drop_path_rate=0.5),
    "timm_resnext": lambda: _timm_resnet("seresnext50_32x4d", cardinality=2, base_width=32),
    "timm_mobilenet_v2": lambda: _timm_mobile(
        timm.models.EfficientNet, "ds_r1_k3_s1_c8", "ir_r2_k3_s2_e2_c8", act_layer=nn.ReLU6
    ),
    "timm_mobilenet_v3": lambda: _timm_mobile(
        timm.models.MobileNetV3,
        "ds_r1_k3_s2_c8_nre",
        "ir_r2_k5_s2_e2_c8_se0.25",
        act_layer=nn.Hardswish,
        pad_type="same",
    ),
    "timm_efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5, drop_path_rate=0.5),
    "timm_regnet": lambda: timm_regnet.RegNet(
        timm_regnet.RegNetCfg(6, 8, 8.0, 2.0, 4, se_ratio=0.25, stem_width=8),
        num_classes=5,
        drop_path_rate=0.5,
    ),
    "timm_densenet": lambda: timm.models.DenseNet(4, (2, 2), num_classes=5, bn_size=2),
    "timm_convnext": lambda: timm.create_model(
        "convnext_atto", depths=(1, 1, 2, 1), dims=(8,) * 4, num_classes=5, drop_path_rate=0.5
    ),
    "unet": UNet,
}


def lively(model):
    """The model with no vector at its initial value, which would hide a term that is left out."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.uniform_(*((-0.3, 0.3) if name.endswith(("bias", "mean")) else (0.7, 1.3)))
    return model


def seeded(model, *args, **kwargs):
    torch.manual_seed(1)
    return model(*args, **kwargs)


def flattened(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors if tensor is not None])


def train_step(model, x, optimizer=None):
    y = seeded(model, x)
    (y - 1).square().mean().backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    return y


def assert_same_state(model, stock, bound):
    """Compares the gradients, the parameters and the buffers, each kind as a whole."""
    for what, read in (
        ("gradients", lambda m: [p.grad for p in m.parameters() if p.grad is not None]),
        ("parameters", lambda m: list(m.parameters())),
        ("statistics", lambda m: [b for b in m.buffers() if b.is_floating_point()]),
        ("counters", lambda m: [b for b in m.buffers() if not b.is_floating_point()]),
    ):
        assert len(read(model)) == len(read(stock)), what
        if read(stock):
            assert_close(flattened(read(model)), flattened(read(stock)), bound, what)


def operators(function, *args, **kwargs):
    """The names of the operators that a call runs, in order, without allocations or what a capture fakes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args, **kwargs)
    captures = [event.time_range for event in profile.events() if event.name.startswith("fullgraph_capture")]
    ran = [e for e in profile.events() if not any(c.start <= e.time_range.start <= c.end for c in captures)]
    names = [event.name for event in ran if event.name.startswith(("aten::", "miconv::"))]
    return [name for name in names if "empty" not in name]


def is_fused(function, *args, **kwargs):
    """Whether a call runs kernels of ours, and no convolution or batch norm of PyTorch's."""
    names = operators(function, *args, **kwargs)
    stock = [name for name in names if name.startswith("aten::") and ("conv" in name or "batch_norm" in name)]
    return not stock and any(name.startswith("miconv::") for name in names)
