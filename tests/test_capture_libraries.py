"""Small models from other libraries, fused as they come. Each is captured whole."""

import copy

import pytest
import torch
from networks import is_fused, lively
from reference import assert_close
from test_capture import assert_trains_alike, with_forward

import torch_miconv as mc

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def both(stock, device):
    stock = lively(stock).to(device, torch.float64).eval()
    return mc.fuse(copy.deepcopy(stock)), stock


def noise(device, *sizes):
    return torch.randn(sizes, device=device, dtype=torch.float64)


def image_vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=2, sample_size=16)


@torch.no_grad()
def test_a_vae_decodes(device, attempts):
    (model, stock), latents = both(image_vae(), device), noise(device, 1, 4, 4, 6)
    assert_close(model.decode(latents).sample, stock.decode(latents).sample, 1e-9)
    assert is_fused(model.decode, latents) and attempts == ["Decoder"]


@pytest.mark.slow
@torch.no_grad()
def test_a_vae_decodes_tiles_of_many_sizes(device, attempts):
    model, stock = both(image_vae(), device)
    model.enable_tiling(), stock.enable_tiling()
    for latents in (noise(device, 1, 4, 15, 16), noise(device, 1, 4, 17, 14)):
        assert_close(model.decode(latents).sample, stock.decode(latents).sample, 1e-9)
    assert attempts == ["Decoder"] * 2


@pytest.mark.slow
@torch.no_grad()
def test_a_video_vae_keeps_its_cached_frames(device, attempts):
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan(base_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])
    model, stock = both(vae, device)
    for frames in (3, 3):
        latents = noise(device, 1, 16, frames, 4, 4)
        assert_close(model.decode(latents).sample, stock.decode(latents).sample, 1e-6)  # resamples in float32
    assert attempts == ["WanDecoder3d"] * 3  # for the first frame, the second, and the rest


@pytest.mark.slow
@torch.no_grad()
def test_a_diffusion_unet_takes_each_step_and_a_lora(device, attempts):
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    unet = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    pair, x, text = both(unet, device), noise(device, 2, 4, 8, 8), noise(device, 2, 3, 8)

    def assert_alike():
        for step in torch.tensor([900, 500, 100], device=device):
            assert_close(*(each(x, step, encoder_hidden_states=text).sample for each in pair), 1e-9)

    assert_alike()
    assert attempts == ["UNet2DConditionModel"]
    for each in pair:
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    assert_alike()
    for each in pair:
        each.disable_adapters()
    assert_alike()
    assert is_fused(pair[0], x, 1, text)


@pytest.mark.slow
def test_a_vocoder_with_weight_norm_trains(device, attempts):
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    sizes = {"upsample_rates": [2], "upsample_kernel_sizes": [4], "resblock_kernel_sizes": [3, 5]}
    config = SpeechT5HifiGanConfig(model_in_dim=6, upsample_initial_channel=8, initializer_range=0.2, **sizes)
    (vocoder := SpeechT5HifiGan(config)).apply_weight_norm()
    model, stock = both(vocoder, device)
    for frames in (9, 12, 17):
        assert_trains_alike(model, stock, noise(device, 2, frames, 6))
    assert attempts == ["SpeechT5HifiGan"] * 2


def scan(device, *sizes):
    from monai.data import MetaTensor

    x = MetaTensor(noise(device, *sizes), affine=torch.eye(4) * 2, meta={"patient": "a"})
    x.is_batch = True
    return x


def assert_same_metadata(y, expected):
    assert type(y) is type(expected)
    assert_close(y.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor), 1e-9)
    for name in ("meta", "is_batch", "applied_operations"):
        assert str(getattr(y, name, None)) == str(getattr(expected, name, None))


@pytest.mark.slow
def test_a_unet_passes_metadata_on(device, attempts):
    from monai.networks.nets import DynUNet

    model, stock = both(DynUNet(3, 1, 2, (3, 3, 3), (1, 2, 2), (2, 2), filters=(4, 4, 4)), device)
    x = scan(device, 2, 1, 8, 8, 8)
    assert_same_metadata(model(x), stock(x))
    assert_trains_alike(model, stock, x)
    assert attempts == ["DynUNet"] and "as written" not in mc.report(model)


def asks_for_the_class(self, x):
    from monai.data import MetaTensor

    return self.stem(x) * (2 if isinstance(x, MetaTensor) else 3), x


WITH_METADATA = {
    "results": lambda self, x: (self.norm(self.conv(x)), x, self.conv.weight * 2, torch.ones(x.shape)),
    "class": asks_for_the_class,
    "attribute": lambda self, x: (self.stem(x) * (2 if hasattr(x, "affine") else 3),),
    "reading": lambda self, x: (self.stem(x) * len(x.meta["patient"]),),
    "sample": lambda self, x: (self.stem(x)[0],),
}


@pytest.mark.parametrize("name", WITH_METADATA)
def test_a_forward_that_could_tell_sees_the_metadata(device, name):
    (model, stock), x = both(with_forward(WITH_METADATA[name]), device), scan(device, 2, 4, 5, 5)
    if name == "sample":
        x = type(x)(x.as_tensor(), affine=torch.stack([torch.eye(4), torch.eye(4) * 2]))
        x.meta, x.is_batch = {"affine": x.affine}, True
    for y, expected in zip(model(x), stock(x), strict=True):
        assert_same_metadata(y, expected)
    assert ("as written" not in mc.report(model)) == (name == "results")


@pytest.mark.slow
@torch.no_grad()
def test_a_detector_renews_its_anchors(device, attempts):
    from ultralytics.nn.tasks import DetectionModel

    backbone = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "C2f", [8, True]], [-1, 1, "Conv", [16, 3, 2]]]
    config = {"nc": 2, "backbone": backbone, "head": [[[1, 2], 1, "Detect", ["nc"]]]}
    model, stock = both(DetectionModel(config, verbose=False).fuse(verbose=False), device)
    for turn, width in enumerate((16, 16, 16, 24, 32, 40, 48, 56, 16)):
        x = noise(device, 1, 3, 16, width)
        assert_close(model(x)[0], stock(x)[0], 1e-9)
        assert turn != 2 or "as written" not in mc.report(model)
    assert attempts == ["DetectionModel"] * 2 + ["C2f"] and is_fused(model, x)
