"""A frozen model gives what its present weights would, however they came to change."""

import copy
import gc
import io

import pytest
import torch
from networks import FAMILIES, assert_same_state, lively, train_step
from reference import assert_close, reference
from test_fuse import Block, fused_adamw_step
from torch import nn
from torch.nn.utils import prune

import torch_miconv as mc
from torch_miconv.rewrite.graph import stretch


@pytest.fixture
def pair(device):
    stock = lively(Block()).to(device).eval()
    return mc.fuse(copy.deepcopy(stock), freeze=True), stock, torch.randn(3, 4, 5, 5, device=device)


@pytest.fixture
def snapshots(monkeypatch):
    taken = []
    monkeypatch.setattr(
        stretch, "snapshot_of", lambda *given, of=stretch.snapshot_of: taken.append(1) or of(*given)
    )
    return taken


@torch.no_grad()
def assert_alike(model, stock, x):
    for _ in range(4):  # the later calls are replayed
        assert_close(model(x), stock(x), 1e-5)


def lora(*targets):
    import peft

    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)


def merge_a_lora(model):
    import peft

    peft.get_peft_model(model, lora("conv")).merge_and_unload()


def copy_an_ema(model):
    from diffusers.training_utils import EMAModel

    EMAModel([parameter * 2 for parameter in model.parameters()]).copy_to(model.parameters())


def free_and_refill(model):
    """As FSDP does."""
    weight = model.conv.weight
    values, storage = weight.detach() * 2, weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    weight.data.copy_(values)


def datas(model):
    return [tensor.data for tensor in model.state_dict().values() if tensor.is_floating_point()]


EDITS = {
    "data": lambda m: [tensor.mul_(2) for tensor in datas(m)],
    "foreach": lambda m: torch._foreach_lerp_(datas(m), [torch.ones_like(each) for each in datas(m)], 0.5),
    "fused_adamw": fused_adamw_step,
    "pruning": lambda m: prune.remove(prune.l1_unstructured(m.conv, "weight", 0.5), "weight"),
    "vector": lambda m: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(m.parameters()) * 2, m.parameters()
    ),
    "transposed": lambda m: setattr(m.stem[0].weight, "data", m.stem[0].weight.data.mT),
    "dlpack": lambda m: torch.from_dlpack(m.conv.weight.detach()).mul_(2),
    "shared": lambda m: m.conv.weight.share_memory_().data.mul_(2),
    "statistics": lambda m: m.norm.forward.__func__(
        copy.copy(m.norm).train(), m.norm.bias.new_ones(2, 4, 1, 1)
    ),
    "lora": merge_a_lora,
    "ema": copy_an_ema,
    "storage": free_and_refill,
}


@pytest.mark.parametrize("edit", EDITS)
def test_results_follow_an_edit(pair, edit):
    model, stock, x = pair
    for _ in range(2):
        assert_alike(*pair)
        before = stock(x)
        for each in (model, stock):
            torch.manual_seed(0)
            EDITS[edit](each)
        assert edit in ("pruning", "ema") or not torch.equal(stock(x), before)
    assert_alike(*pair)


def test_weights_are_packed_once_for_each_edit(snapshots):
    stock, x = lively(Block()).eval(), torch.randn(3, 4, 5, 5)
    model = mc.fuse(copy.deepcopy(stock), freeze=True)
    assert_alike(model, stock, x)
    assert len(snapshots) == 2
    for each in (model, stock):
        each.conv.weight.data.mul_(2)
    assert_alike(model, stock, x)
    assert len(snapshots) == 3 and "; frozen" in mc.report(model)
    torch.save(model.state_dict(), io.BytesIO())
    assert_alike(model, stock, x)


def test_models_that_share_a_weight_both_see_its_edit(pair):
    first, stock, x = pair
    second = mc.fuse(copy.deepcopy(stock), freeze=True)
    second.conv.weight = first.conv.weight
    for _ in range(2):
        assert_alike(first, stock, x), assert_alike(second, stock, x)
        first.conv.weight.data.mul_(2), stock.conv.weight.data.mul_(2)


def test_weights_in_numpys_memory_are_read_at_each_call():
    stock, x = lively(Block()).eval(), torch.randn(3, 4, 5, 5)
    model, array = mc.fuse(copy.deepcopy(stock), freeze=True), stock.conv.weight.detach().numpy().copy()
    model.conv.weight.data = stock.conv.weight.data = torch.from_numpy(array)
    for _ in range(2):
        assert_alike(model, stock, x)
        array *= 2


class Masked(nn.Conv2d):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


def test_a_forward_may_edit_its_weight(device):
    stock = lively(nn.Sequential(Masked(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())).to(device).eval()
    assert_alike(mc.fuse(copy.deepcopy(stock), freeze=True), stock, torch.randn(2, 4, 6, 6, device=device))


def test_a_lora_that_is_merged_again(device):
    import peft

    stock, x = (
        peft.get_peft_model(lively(Block()), lora("conv")).to(device).eval(),
        torch.randn(2, 4, 6, 6).to(device),
    )
    stock.merge_adapter()
    model = mc.fuse(copy.deepcopy(stock), freeze=True)
    assert_alike(model, stock, x)
    for each in (model, stock):
        each.unmerge_adapter()
        each.conv.set_scale("default", 0.5)
        each.merge_adapter()
    assert_alike(model, stock, x)


def test_a_lora_that_diffusers_fuses(device):
    import diffusers

    stock = diffusers.AutoencoderKL(4, 4, block_out_channels=(4,), norm_num_groups=2).to(device).eval()
    model, x = mc.fuse(copy.deepcopy(stock), freeze=True), torch.randn(2, 4, 6, 6, device=device)
    assert_alike(model.decoder, stock.decoder, x)
    for each in (model, stock):
        torch.manual_seed(0)
        each.add_adapter(lora("conv1", "conv2"))
        each.fuse_lora()
        each.unload_lora()
    assert_alike(model.decoder, stock.decoder, x)


@pytest.mark.parametrize(
    "thaw",
    [
        lambda m: m.train().eval(),
        lambda m: m.stem.train().eval(),
        lambda m: m.load_state_dict(m.state_dict()),
        lambda m: m.to(torch.float32),
    ],
)
def test_freezing_ends(pair, thaw, snapshots):
    assert_alike(*pair)
    thaw(pair[0])
    snapshots.clear()
    assert_alike(*pair)
    assert not snapshots and "frozen" not in mc.report(pair[0])


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m[0].weight.mul_(0.9),
        pytest.param(
            lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 0.9)), marks=pytest.mark.slow
        ),
        pytest.param(lambda m: setattr(m[1], "eps", m[1].eps * 2), marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_outdated_weights_are_freed(edit):
    def live_bytes():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        storages = (each.untyped_storage() for each in tensors if each.is_cpu and torch._C._has_storage(each))
        return sum(storage.nbytes() for storage in set(storages))

    model = mc.fuse(nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU()).eval(), freeze=True)
    x, sizes = torch.randn(1, 64, 16, 16), []  # with few pixels, the weight would not be packed
    for _ in range(4):
        edit(model)
        model(x), model(x), model(x)
        sizes.append(live_bytes())
    assert sizes[-1] - sizes[0] < model[0].weight.nbytes
    model.train()
    assert live_bytes() < sizes[-1] - model[0].weight.nbytes


def test_a_norm_after_an_unbatched_convolution(device):
    """The convolution gives [channels, length], which the norm reads as [batch, features]."""
    stock = lively(nn.Sequential(nn.Conv1d(3, 6, 3, padding=1), nn.BatchNorm1d(6))).to(device).eval()
    assert_alike(mc.fuse(copy.deepcopy(stock), freeze=True), stock, torch.randn(3, 6, device=device))


@pytest.mark.parametrize(
    ("weight", "variance", "scale", "size"), [(30, 1e-4, 100, 1e-3), (1e-3, 1e3, 1e-3, 3e3)]
)
@torch.no_grad()
def test_the_weight_times_the_norms_gain_need_not_fit_float16(device, weight, variance, scale, size):
    conv, norm = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8)
    conv.weight.normal_(0, weight), norm.running_var.fill_(variance), norm.weight.fill_(scale)
    model = nn.Sequential(conv, norm).to(device, torch.float16).eval()
    x = (size * torch.randn(2, 8, 6, 6, device=device)).half()
    exact = reference(model, x)
    assert_close(mc.fuse(model, freeze=True)(x), exact, 2e-3)


def test_a_frozen_model_still_gives_gradients_and_follows_autocast(device):
    stock = lively(FAMILIES["unet"]()).to(device).eval()
    model, x = mc.fuse(copy.deepcopy(stock), freeze=True), torch.randn(1, 3, 8, 8, device=device)
    for enabled in (True, False, True):
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled):
            y, expected = model(x), stock(x)
        assert y.dtype == expected.dtype
        assert_close(y, expected, 1e-2 if enabled else 1e-5)
    train_step(model, x), train_step(stock, x)
    assert_same_state(model, stock, 1e-4)
