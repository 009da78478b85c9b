"""Present-day models as their own libraries build them, with random weights, and the inputs to time."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from routes import condition
from torch import Tensor, nn


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    gpu_input: tuple[int, ...]
    cpu_input: tuple[int, ...]


class _Called(nn.Module):
    """Gives a model the signature that the benchmark expects, from one tensor to one."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


def _image_vae() -> nn.Module:
    from diffusers import AutoencoderKL

    widths = (128, 256, 512, 512)
    return AutoencoderKL(
        block_out_channels=widths,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        layers_per_block=2,
        latent_channels=16,
    ).decoder


def _diffusion_unet() -> nn.Module:
    from diffusers import UNet2DModel

    widths = (128, 256, 256, 512)
    model = UNet2DModel(
        block_out_channels=widths,
        down_block_types=["DownBlock2D"] * len(widths),
        up_block_types=["UpBlock2D"] * len(widths),
        layers_per_block=1,
        add_attention=False,
    )
    return _Called(model, lambda unet, x: unet(x, timestep=torch.arange(len(x), device=x.device)).sample)


def _video_vae() -> nn.Module:
    from diffusers import AutoencoderKLWan

    return _Called(AutoencoderKLWan(), lambda vae, latents: vae.decode(latents).sample)


def _nnunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=4,
        filters=(32, 64, 128, 256, 320, 320),
        kernel_size=(3,) * 6,
        strides=(1, 2, 2, 2, 2, 2),
        upsample_kernel_size=(2,) * 5,
    )


def _yolo() -> nn.Module:
    os.environ["YOLO_OFFLINE"] = "true"  # or the import looks up hosts
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or it sets this to 1
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11m.yaml", verbose=False)
    condition(model, torch.randn(2, 3, 128, 128))  # before its norms are folded, or its values all vanish
    return _Called(model.eval().fuse(verbose=False), lambda detector, images: detector(images)[0])


class _DenseBlock(nn.Module):
    """ESRGAN's: five layers, each of which takes the input and all results so far."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.inner = nn.ModuleList(nn.Conv2d(width + growth * i, growth, 3, padding=1) for i in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.inner:
            features.append(nn.functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return self.last(torch.cat(features, 1)) * 0.2 + x


def _upscaler() -> nn.Module:
    conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
    layers = [conv(3, 64), *(_DenseBlock() for _ in range(12))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), conv(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, conv(64, 3))


def _vocoder() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03))


def _codec() -> nn.Module:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig()).decoder


WORKLOADS = {
    "image_vae": Workload(_image_vae, (1, 16, 128, 128), (1, 16, 24, 24)),
    "video_vae": Workload(_video_vae, (1, 16, 3, 60, 104), (1, 16, 2, 8, 8)),
    "diffusion_unet": Workload(_diffusion_unet, (32, 3, 128, 128), (2, 3, 64, 64)),
    "nnunet": Workload(_nnunet, (2, 1, 128, 128, 128), (1, 1, 64, 64, 64)),
    "yolo": Workload(_yolo, (32, 3, 640, 640), (1, 3, 640, 640)),
    "upscaler": Workload(_upscaler, (1, 3, 512, 512), (1, 3, 96, 96)),
    "vocoder": Workload(_vocoder, (16, 800, 80), (1, 200, 80)),
    "codec": Workload(_codec, (4, 1024, 860), (1, 1024, 43)),
}
