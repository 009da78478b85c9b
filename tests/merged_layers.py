"""Blocks whose layers may run as one kernel, and a check of each config against the separate launches."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn

import torch_miconv as mc
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.problem.device import Device
from torch_miconv.selection import merging
from torch_miconv.selection.candidates import cheapest
from torch_miconv.selection.dispatch import Selection
from torch_miconv.selection.options import default_solvers

HOPPER = gpu_named("sm_90", 132)
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or Device.of(torch.device("cuda")).architecture != "sm_90",
    reason="needs Hopper",
)


def normed(channels, made, activation=nn.Identity, size=1, **settings):
    norm = nn.BatchNorm2d(made, eps=0.1)
    for vector in (norm.weight, norm.running_var):
        nn.init.uniform_(vector, 0.5, 2)
    for vector in (norm.bias, norm.running_mean):
        nn.init.normal_(vector, std=0.5)
    conv = nn.Conv2d(channels, made, size, bias=False, **{"padding": size // 2} | settings)
    nn.init.normal_(conv.weight, std=2 * conv.weight[0].numel() ** -0.5)
    return nn.Sequential(conv, norm, activation())


class Excited(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(channels, 6, 1), nn.SiLU(), nn.Conv2d(6, channels, 1), nn.Sigmoid()
        )

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


class Inverted(nn.Module):
    def __init__(self, channels, hidden, made, size=3, stride=1, activation=nn.ReLU6, excites=False, **more):
        super().__init__()
        self.channels, self.adds = channels, channels == made and stride == 1 and not more
        self.layers = nn.Sequential(
            normed(channels, hidden, activation),
            normed(hidden, hidden, activation, size, stride=stride, groups=hidden, **more),
            *[Excited(hidden)] * excites,
            normed(hidden, made),
        )

    def forward(self, x):
        return x + self.layers(x) if self.adds else self.layers(x)


class Perceptron(nn.Module):
    """As in ConvNeXt."""

    def __init__(self, channels, hidden, activation=nn.GELU):
        super().__init__()
        self.channels, self.gain = channels, nn.Parameter(torch.randn(channels))
        self.mixing = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.layers = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, hidden), activation(), nn.Linear(hidden, channels)
        )

    def forward(self, x):
        return (self.layers(self.mixing(x).permute(0, 2, 3, 1)) * self.gain).permute(0, 3, 1, 2) + x


class Seam(nn.Module):
    """A bottleneck's last layer and the next one's first."""

    def __init__(self, channels, hidden, made, narrow=16):
        super().__init__()
        self.channels, self.shortcut = channels, normed(channels, hidden)
        self.last = nn.Sequential(normed(channels, narrow, nn.ReLU, 3), normed(narrow, hidden))
        self.first = normed(hidden, made, nn.ReLU)

    def forward(self, x):
        hidden = torch.relu(self.last(x) + self.shortcut(x))
        return self.first(hidden), hidden


class Narrowing(Seam):
    """What else reads the hidden tensor has a stride."""

    def __init__(self, *sizes, size=1, stride=2):
        super().__init__(*sizes)
        self.other = normed(sizes[1], 16, size=size, stride=stride)

    def forward(self, x):
        first, hidden = super().forward(x)
        return first, self.other(hidden)


class Projected(nn.Module):
    """A bottleneck's last layer and its shortcut, in either order."""

    def __init__(self, channels, narrow, made, stride=2, activation=nn.ReLU, shortcut_first=False):
        super().__init__()
        self.channels, self.activation, self.shortcut_first = channels, activation(), shortcut_first
        self.middle, self.last = normed(channels, narrow, nn.ReLU, 3, stride=stride), normed(narrow, made)
        self.shortcut = normed(channels, made, stride=stride)

    def forward(self, x):
        if self.shortcut_first:
            return self.activation(self.shortcut(x) + self.last(self.middle(x)))
        return self.activation(self.last(self.middle(x)) + self.shortcut(x))


class PooledImage(nn.Sequential):
    def __init__(self, channels, made, size, padding, pool_padding, activation=nn.ReLU, planar=False, **pool):
        stem = normed(channels, made, activation, size, stride=2, padding=padding)
        stem[1].weight.data[::3] *= -1
        super().__init__(
            stem,
            nn.MaxPool2d(**{"kernel_size": 3, "stride": 2, "padding": pool_padding} | pool),
            normed(made, 8, size=3),
        )
        self.channels, self.planar = channels, planar


def with_biases(block):
    for layer in block.modules():
        if isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.randn(layer.out_channels))
    return block


def prepared(block, samples, pixels, dtype, device):
    x = torch.randn(samples, *pixels, block.channels, device=device, dtype=dtype).permute(0, 3, 1, 2)
    return block.eval().to(device, dtype), x.contiguous() if getattr(block, "planar", False) else x


def as_on(card, each):
    if not isinstance(getattr(each.launch, "subject", None), Selection):
        return each
    selection = each.launch.subject
    problem = dataclasses.replace(selection.problem, device=card)
    selection = selection._replace(problem=problem, choice=cheapest(problem, selection.options))
    return each._replace(launch=each.launch._replace(subject=selection))


def recordings(model, x, solvers=None, card=HOPPER):
    """The given tensors, launches and results of each stretch. The CPU's stand in for those of `card`."""
    found = []

    def keep(graph, given, launches, results):
        found.append((given, [as_on(card, each) for each in launches] if x.is_cpu else launches, results))
        return launches

    options = mc.options(solvers=solvers or default_solvers())
    with mock.patch.object(merging.MergingGraph, "merged", keep), torch.no_grad(), options:
        mc.fuse(model)(x)
    return found


def labels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


def all_tensors(given, launches):
    tensors = dict(enumerate(given))
    for each in launches:
        outputs = each.launch(tuple(map(tensors.get, each.inputs)), each.scalars)
        tensors.update(zip(each.outputs, outputs, strict=True))
    return tensors


def merged_results(merger, tensors):
    """By their numbers."""
    tensors = dict(tensors)
    for each in merger.launches():
        outputs = each.launch(tuple(map(tensors.get, each.inputs)), each.scalars)
        tensors.update(made := dict(zip(each.outputs, outputs, strict=True)))
    return made


def worst_error(merger, config, tensors):
    """Of any element, against the separate launches, in roundings of the largest."""
    errors = []
    for number, output in merged_results(merger._replace(config=config), tensors).items():
        expected = tensors[number]
        assert (output.shape, output.stride()) == (expected.shape, expected.stride())
        if output.dim() == 3:  # moments, of which only the means are wanted
            output, expected = output[:, 0], expected[:, 0]
        step = next(layer.seen_stride for layer in merger.group if layer.result == number)
        if step > 1:
            output, expected = output[..., ::step, ::step], expected[..., ::step, ::step]
        errors.append((output - expected).abs().max().float() / expected.abs().max())
        output.fill_(torch.nan)  # the next run is likely to get this memory
    return torch.stack(errors).max() / torch.finfo(output.dtype).eps


# Each with a batch and an image. Strips, bands, tiles, slices and chunks are all ragged somewhere.
CASES = {
    "plain": (lambda: Inverted(24, 144, 24), 3, (9, 16)),
    "strided": (lambda: Inverted(16, 72, 40, stride=2, activation=nn.ReLU), 2, (13, 30)),
    "unpadded": (lambda: Inverted(8, 40, 8, stride=2, padding=0, activation=nn.Hardswish), 1, (10, 18)),
    "tiny": (lambda: Inverted(40, 80, 72, activation=nn.SiLU), 5, (2, 3)),
    "excited": (lambda: Inverted(24, 88, 24, 3, 1, nn.SiLU, True), 3, (7, 9)),
    "excited_strided": (lambda: Inverted(32, 96, 112, 3, 2, nn.SiLU, True), 1, (14, 17)),
    "excited_5": (lambda: Inverted(48, 200, 48, 5, 1, nn.Hardswish, True), 3, (7, 8)),
    "excited_5_strided": (lambda: Inverted(40, 136, 192, 5, 2, nn.SiLU, True), 2, (15, 16)),
    "plain_5": (lambda: Inverted(24, 72, 24, 5), 2, (9, 10)),
    "strided_5": (lambda: Inverted(16, 48, 40, 5, 2), 1, (12, 19)),
    "perceptron": (lambda: Perceptron(96, 384), 3, (11, 13)),
    "perceptron_wide": (lambda: Perceptron(192, 328), 2, (10, 13)),
    "perceptron_narrow": (lambda: Perceptron(24, 40), 3, (13, 17)),
    "perceptron_relu": (lambda: Perceptron(80, 136, nn.ReLU), 1, (9, 9)),
    "seam_uneven": (lambda: Seam(40, 152, 120, 136), 2, (14, 15)),
    "biased": (lambda: with_biases(Inverted(16, 48, 16)), 2, (8, 9)),
    "seam": (lambda: Seam(64, 256, 64, 64), 3, (11, 13)),
    "seam_wide": (lambda: Seam(72, 152, 248), 2, (9, 15)),
    "seam_sampled": (lambda: Narrowing(32, 136, 64), 3, (11, 13)),
    "projected": (lambda: Projected(200, 72, 264), 3, (19, 22)),
    "projected_first": (lambda: Projected(24, 136, 40, (1, 3), nn.Identity, True), 2, (13, 16)),
    "stem": (lambda: PooledImage(3, 64, 7, 3, 1), 2, (30, 224)),
    "stem_planar": (lambda: PooledImage(3, 104, 7, 0, 0, planar=True, ceil_mode=True), 3, (21, 245)),
    "stem_small": (lambda: PooledImage(1, 24, 3, 1, 1, nn.ReLU6, ceil_mode=True), 2, (12, 231)),
}


def case(name, dtype, device):
    make, samples, pixels = CASES[name]
    return prepared(make(), samples, pixels, dtype, device)
