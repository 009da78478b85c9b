"""The runs behind each section of docs/benchmarks.md and results.md, and the speed that each should reach."""

from collections.abc import Mapping
from typing import NamedTuple


class Run(NamedTuple):
    title: str
    command: str  # a script of this folder, and its arguments
    targets: Mapping[str, float | None] = {}  # of the classes to show; "all" for their sum, or for a model
    environment: Mapping[str, str] = {}


def _resnet_layers(title: str, arguments: str, target: float) -> Run:
    return Run(f"ResNet-50's layers, {title}", f"layers.py --model resnet50 {arguments}", {"all": target})


def _model(title: str, arguments: str, target: float | None = None, unmodified: float | None = None) -> Run:
    return Run(title, f"models.py {arguments}", {"all": target, "unmodified": unmodified})


_GPU_CLASSES = {
    "pointwise": 1.05,
    "dense": 1.1,
    "grouped": 1.7,
    "depthwise": 2.6,
    "stem": 3,
    "large_depthwise": 15,
}
_AWKWARD = {"narrow": 2, "few_channels": 2.5, "sequence": 2.2, "long_stride": 1, "odd": 1.4, "small": 1.2}
_CPU_CLASSES = {"pointwise": 1.1, "dense": 1.4, "grouped": 2, "depthwise": 2.5, "stem": 1.4}
_CPU_LAYERS = [
    Run("{}", "layers.py --tuned", _CPU_CLASSES),
    _resnet_layers("NCHW", "--layout nchw", 1.5),
]
_CPU_ROUTES = "--routes compiled onnxruntime openvino unmodified frozen"
_CPU_MODELS = [
    _model("Image VAE", f"image_vae {_CPU_ROUTES}", 2.6),
    _model("Upscaler", f"upscaler {_CPU_ROUTES}", 1.8),
    _model("nnU-Net", f"nnunet {_CPU_ROUTES}", 1.6),
    _model("Vocoder", f"vocoder {_CPU_ROUTES}", 1.25),
    _model("YOLO", f"yolo {_CPU_ROUTES}", 1.05),
    _model("ConvNeXt-T, batch 8", f"timm/convnext_tiny {_CPU_ROUTES}", 1),
    _model("EfficientNet-B0, batch 8", f"timm/efficientnet_b0 {_CPU_ROUTES}", 1.3),
    _model("MobileNetV2, batch 8", f"mobilenet_v2 {_CPU_ROUTES}", 1.3),
    _model("ResNet-50, batch 8", f"resnet50 {_CPU_ROUTES}", 1.25),
    _model("ResNet-50 training, batch 8", "resnet50 --train --routes unmodified fused", 1.5),
]
_AVX2 = {"MICONV_CPU_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}

SECTIONS = {
    "gpu-models": [
        _model("ResNet-50 inference, batch 128", "resnet50", 2, 1.5),
        _model("MobileNetV2 inference, batch 128", "mobilenet_v2", 2.6, 1.5),
        _model("ResNet-50 training, batch 128", "resnet50 --train", 1.55, 1.25),
        _model("MobileNetV2 training, batch 128", "mobilenet_v2 --train", 1.4),
        _model("ResNet-50 inference, batch 1", "resnet50 --batch 1", 1.3),
    ],
    "gpu-workloads": [
        _model("Image VAE", "image_vae", 1.7, 1.4),
        _model("Video VAE", "video_vae", 1.5, 1.2),
        _model("Diffusion U-Net, training", "diffusion_unet --train", 1.5, 1.2),
        _model("nnU-Net", "nnunet", 1.8, 1.2),
        _model("nnU-Net, training", "nnunet --train", 1.7, 1.2),
        _model("YOLO", "yolo", 1.6, 1.2),
        _model("Upscaler", "upscaler", 2, 1.3),
        _model("Vocoder", "vocoder", 2.5, 1.5),
        _model("Codec", "codec", 1.6, 1.3),
        _model("ConvNeXt-T", "timm/convnext_tiny", 1.5, 1.2),
        _model("EfficientNet-B0", "timm/efficientnet_b0", 1.8, 1.2),
    ],
    "gpu-layers": [Run("{}", "layers.py --tuned", _GPU_CLASSES)],
    "gpu-other-layers": [
        _resnet_layers("NCHW", "--layout nchw", 1.25),
        _resnet_layers("TF32 NCHW", "--dtype tf32 --layout nchw", 1),
        _resnet_layers("float32, igemm_tiled", "--dtype float32 --solvers igemm_tiled", 0.9),
        _resnet_layers("igemm_triton", "--solvers igemm_triton", 0.6),
    ],
    "gpu-awkward": [Run("{}", "layers.py awkward.csv --by model --tuned", _AWKWARD)],
    "gpu-norm": [
        Run("Batches", "norm.py"),
        Run("One image", "norm.py --activation silu --shape 1,128,1024,1024 --shape 1,32,2048,2048"),
    ],
    "gpu-host": [Run("Host", "host.py --only warm new lengths workspace measure")],
    "cpu-models": _CPU_MODELS,
    "cpu-layers": [
        *_CPU_LAYERS,
        _resnet_layers("bfloat16", "--dtype bfloat16", 1.2),
        Run("{}, AVX2", "layers.py", dict.fromkeys(_CPU_CLASSES, 1), _AVX2),
    ],
    "cpu-scaling": [Run("Scaling", "cpu_scaling.py")],
    "cpu-host": [Run("Host", "host.py --only build warm new import workspace")],
    # For a processor with no AVX-512. It runs only when it is named.
    "avx2-layers": [Run("{}", "layers.py", dict.fromkeys(_CPU_CLASSES, 1))],
}
