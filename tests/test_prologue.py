"""A norm and its activation in a convolution's prologue. With no GPU, the CPU's launches stand in."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from graphs import declared_backend
from merged_layers import HOPPER, all_tensors, labels_of, merged_results, on_hopper, recordings
from torch import nn

import torch_miconv as mc
from torch_miconv.native import extension
from torch_miconv.problem.architectures import gpu_named
from torch_miconv.selection import merging
from torch_miconv.selection.options import default_solvers
from torch_miconv.selection.prologues import prologues
from torch_miconv.solvers.merged.prologue import HaloPrologue

NAME = "halo_prologue"
OTHERS = [name for name in default_solvers() if name != NAME]


def spread(norm):
    """With shifts that no activation takes to zero, so that a mapped border shows."""
    nn.init.uniform_(norm.weight, 0.5, 2).data[::3] *= -1
    nn.init.uniform_(norm.bias, 1, 2).data[::2] *= -1
    return norm


def grouped(channels, groups=2):
    return spread(nn.GroupNorm(groups, channels))


def instance(channels, axes=2):
    return spread(getattr(nn, f"InstanceNorm{axes}d")(channels, affine=True))


def batch(channels):
    norm = spread(nn.BatchNorm2d(channels))
    nn.init.normal_(norm.running_mean), nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def sloped(channels):
    activation = nn.PReLU(channels)
    nn.init.uniform_(activation.weight, -1, 2)
    return activation


class Normed(nn.Sequential):
    """A layer comes first, so that the norm's input is the model's own."""

    def __init__(self, norm, activation, conv, *rest):
        kind = getattr(nn, f"Conv{conv.weight.dim() - 2}d")
        super().__init__(kind(8, conv.in_channels, 1), norm, activation, conv, *rest)


class Residual(Normed):
    def forward(self, x):
        x = self[0](x)
        return self[4](self[3](self[2](self[1](x))) + x)


class Shared(Normed):
    def forward(self, x):
        x = self[2](self[1](self[0](x)))
        return self[3](x), x


class Added(Normed):
    """A residual joins the norm."""

    def forward(self, x):
        x = self[0](x)
        return self[3](self[2](self[1](x) + x))


class Sliced(nn.Module):
    """The norm reads one half of a tensor, and the layer writes into a `cat`."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, 48, 1), nn.Conv2d(40, 8, 1)
        self.inner = nn.Sequential(batch(24), nn.ReLU(), nn.Conv2d(24, 16, 3, padding=1))

    def forward(self, x):
        kept, other = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, self.inner(other)], 1))


class Modulated(nn.Module):
    """A factor and a term for each sample, and no norm."""

    def __init__(self):
        super().__init__()
        self.first, self.conv = nn.Conv2d(8, 32, 1), nn.Conv2d(32, 24, 3, padding=1)

    def forward(self, x):
        h = F.relu(self.first(x))
        mean = h.mean((2, 3), keepdim=True)
        return self.conv(F.silu(h * mean + mean))


def conv(channels, made, size=3, axes=2, **settings):
    return getattr(nn, f"Conv{axes}d")(channels, made, size, **{"padding": size // 2} | settings)


# Each with a batch and an image. Tiles, lines and a warp's turns are all ragged somewhere.
CASES = {
    "head": (lambda: Normed(grouped(136), nn.SiLU(), conv(136, 3)), 2, (37, 70)),
    "narrow": (lambda: Normed(instance(16), sloped(16), conv(16, 16, 5)), 3, (51, 69)),
    "strided": (lambda: Normed(instance(40), nn.LeakyReLU(), conv(40, 64, stride=2)), 2, (69, 67)),
    "dilated": (lambda: Normed(grouped(8), nn.ReLU(), conv(8, 88, dilation=3, padding=(7, 0))), 2, (9, 40)),
    "pointwise": (lambda: Normed(grouped(72), nn.Identity(), conv(72, 32, 1)), 3, (5, 7)),
    "residual": (lambda: Residual(batch(32), nn.SiLU(), conv(32, 32), conv(32, 8, 1)), 2, (20, 35)),
    "transposed": (lambda: Normed(instance(48), nn.ReLU(), nn.ConvTranspose2d(48, 24, 4, 2, 1)), 2, (19, 35)),
    "row": (lambda: Normed(grouped(24), nn.SiLU(), conv(24, 32, 7, 1, dilation=2)), 2, (1301,)),
    "strided_row": (lambda: Normed(grouped(16), nn.ReLU(), conv(16, 16, 9, 1, stride=4)), 2, (2100,)),
    "volume": (lambda: Normed(instance(32, 3), nn.LeakyReLU(), conv(32, 32, axes=3)), 2, (5, 18, 19)),
    "thin_volume": (lambda: Normed(instance(16, 3), sloped(1), conv(16, 16, axes=3)), 1, (4, 9, 35)),
    "strided_volume": (lambda: Normed(grouped(16), nn.SiLU(), conv(16, 32, 3, 3, stride=2)), 2, (5, 9, 20)),
    "sliced": (Sliced, 2, (18, 21)),
    "modulated": (Modulated, 3, (18, 21)),
}
# These take the next norm's moments too.
MEASURING = {
    "measuring": (lambda: Normed(instance(24), nn.ReLU(), conv(24, 32), instance(32)), 6, (40, 45)),
    "measuring_wide": (lambda: Normed(grouped(32), nn.SiLU(), conv(32, 64), grouped(64)), 1, (40, 45)),
    "measuring_volume": (
        lambda: Normed(instance(16, 3), nn.LeakyReLU(), conv(16, 16, axes=3), instance(16, 3)),
        2,
        (6, 18, 19),
    ),
}


def prepared(model, samples=2, pixels=(9, 10), dtype=torch.bfloat16, device="cpu"):
    """Each sample has a mean and a deviation of its own."""
    x = torch.randn(samples, 8, *pixels) + 1
    x *= torch.arange(1, samples + 1).view(-1, *[1] * (x.dim() - 1))
    return model.eval().to(device, dtype), x.to(device, dtype)


def offers(model, x, **where):
    return [
        each
        for _, launches, results in recordings(model, x, **where)
        for each in prologues(launches, results)
    ]


def variations(offer):
    """With two multiprocessors, a thread block takes several tiles, and a team several samples."""
    activation, problem = offer.mapping.launch.subject.activation, offer.problem
    for cores in (problem.device.cores, 2):
        problem = dataclasses.replace(problem, device=problem.device._replace(cores=cores))
        for config in offer.solver.estimates(problem, activation):
            yield offer._replace(problem=problem, config=config)


def test_each_case_is_offered_and_they_reach_every_variant():
    kernels = set()
    for name, (make, *sizes) in CASES.items():
        found = offers(*prepared(make(), *sizes))
        assert len(found) == 1, name
        for fold, layer in (each.programs() for each in variations(found[0])):
            assert fold.steps[-1][1] == "fold_maps"
            assert {unit for unit, _, _ in layer.steps} <= set(found[0].solver.units(HOPPER))
            kernels.add(layer.steps[-1][1])
    rows = extension.variants("gpu/sm90/halo.def")
    assert kernels == {"halo_{}_{}_{}".format(*row[1:4]) for row in rows if not row[0]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Shared(grouped(16), nn.SiLU(), conv(16, 16)),
        lambda: Added(grouped(16), nn.ReLU(), conv(16, 16)),
        lambda: Normed(grouped(16), nn.Mish(), conv(16, 16)),
        lambda: Normed(grouped(12), nn.ReLU(), conv(12, 16)),
        lambda: Normed(grouped(16), nn.ReLU(), conv(16, 16, groups=2)),
        lambda: Normed(grouped(128), nn.ReLU(), conv(128, 128)),
        lambda: Normed(grouped(16), nn.ReLU(), conv(16, 16, padding_mode="reflect")),
    ],
)
def test_a_pass_stays_where_its_result_is_needed_or_the_kernel_lacks_something(make):
    assert offers(*prepared(make())) == []


def test_other_dtypes_cards_and_options_leave_the_pass():
    def count(dtype=torch.bfloat16, **where):
        return len(offers(*prepared(Normed(grouped(16), nn.SiLU(), conv(16, 16)), dtype=dtype), **where))

    assert count() == count(torch.float16) == 1
    assert count(torch.float32) == count(card=gpu_named("sm_80", 108)) == count(solvers=OTHERS) == 0
    with mc.options(workspace_limit=0):
        assert count() == 0


def test_a_pass_does_not_wait_past_a_launch_that_may_write_to_its_input():
    ((_, launches, results),) = recordings(*prepared(Normed(grouped(16), nn.SiLU(), conv(16, 16))))
    (offer,) = prologues(launches, results)
    at, unknown = offer.places[1], offer.mapping._replace(launch=print, outputs=[])
    assert not list(prologues([*launches[:at], unknown, *launches[at:]], results))


@pytest.mark.parametrize(("pixels", "chosen"), [((8, 8), 0), ((512, 512), 1)], ids=str)
def test_only_a_prologue_that_pays_is_chosen(pixels, chosen):
    ((_, launches, results),) = recordings(
        *prepared(Normed(instance(32), nn.ReLU(), conv(32, 32)), 2, pixels)
    )
    assert len(merging.chosen_mergers(launches, results)) == chosen


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES | MEASURING)
def test_every_config_agrees_with_the_pass_and_the_layer_on_cuda(name, dtype):
    make, *sizes = (CASES | MEASURING)[name]
    errors, model_and_input = {}, prepared(make(), *sizes, dtype, "cuda")
    for given, launches, results in recordings(
        *model_and_input, solvers=["halo", NAME] * (name in MEASURING)
    ):
        tensors = all_tensors(given, launches)
        for offer in prologues(launches, results):
            made = offer.layer.outputs[:1]
            if offer.problem.epilogue.destination_strides:
                made = [offer.layer.inputs[2 + offer.problem.epilogue.inputs.index("destination")]]
            expected = tensors[made[0]].clone()
            for each in variations(offer):
                if len(each.programs()[1].description().outputs) < len(each.layer.outputs):
                    continue  # it takes no moments
                tensors[made[0]].fill_(torch.nan)
                outputs = merged_results(each, tensors)
                y = outputs.get(made[0], tensors[made[0]])
                error = (y - expected).abs().max().float() / expected.abs().max() / torch.finfo(dtype).eps
                errors[each.config, each.problem.device.cores] = error.item()
                if len(outputs) > 1:
                    count, mean, _ = list(outputs.values())[-1].unflatten(0, (len(y), -1)).unbind(2)
                    means = (count * mean).sum(1) / count.sum(1)
                    torch.testing.assert_close(means, y.float().flatten(2).mean(2), atol=1e-3, rtol=1e-3)
                y.fill_(torch.nan)  # the next run is likely to get this memory
    assert errors
    assert {key: error for key, error in errors.items() if not error <= 2} == {}


@on_hopper
@pytest.mark.parametrize("name", ["head", "narrow", "residual", "sliced"])
def test_a_nan_reaches_what_it_does_through_the_pass_on_cuda(name):
    model, x = prepared(CASES[name][0](), *CASES[name][1:], device="cuda")
    x[-1, 1, 0, 0] = torch.nan
    ((given, launches, results),) = recordings(model, x)
    (offer,) = prologues(launches, results)
    placed = offer.placed(None)
    merged = [placed.get(place, [each])[0] for place, each in enumerate(launches)]
    found, expected = (all_tensors(given, each)[results[0]].isnan() for each in (merged, launches))
    assert found[-1].any()
    assert not found[0].any()
    assert torch.equal(found, expected)


@on_hopper
@pytest.mark.parametrize("route", ["fuse", "backend"])
@pytest.mark.parametrize("pixels", [(500, 510), (40, 90, 100)], ids=str)
@torch.no_grad()
def test_a_model_with_prologues_is_as_exact_repeats_and_is_reported_on_cuda(pixels, route, monkeypatch):
    monkeypatch.setattr(HaloPrologue, "most_share", 2)
    axes = len(pixels)
    layers = [(instance(32, axes), nn.LeakyReLU(), conv(32, 32, axes=axes)) for _ in range(3)]
    model, x = prepared(Normed(*sum(layers, ())), 4, pixels, device="cuda")
    exact = copy.deepcopy(model).float()(x.float())
    run = mc.fuse(model) if route == "fuse" else torch.compile(model, backend=declared_backend())
    errors = {}
    for merges in (True, False, True):
        with mc.options(solvers=default_solvers() if merges else OTHERS):
            first = run(x)
            assert torch.equal(first, run(x))
            assert (f"miconv::{NAME}.forward" in labels_of(lambda: run(x))) == merges
            assert (f"`{NAME}` ran 3 layers" in mc.report(run)) == merges
        errors[merges] = (first - exact).norm() / exact.norm()
    assert errors[True] <= 1.05 * errors[False] < 0.02
