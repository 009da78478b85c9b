"""Models of torchvision and timm, by name."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_miconv.cli.common import UsageError

_VIDEO_FRAMES = 16


class Network(NamedTuple):
    model: nn.Module
    source: str
    sample_shape: tuple[int, ...]  # of the input, without the batch axis
    preprocess: Callable[[Any], Tensor]  # from a PIL image to one sample
    labels: Sequence[str]  # empty unless the weights are pretrained


def load(name: str, pretrained: bool = False) -> Network:
    """torchvision's model where both have the name. The prefix `timm/` asks for timm's."""
    name = name.strip()
    try:
        from torchvision import models

        families = (models, models.segmentation, models.video)
        own = [known for family in families for known in models.list_models(family)]
        if name.lower() in own:
            return _torchvision(models, name.lower(), pretrained)
        import timm
    except ImportError as error:
        raise UsageError(f"{error}. Install the models with `pip install torchvision timm`.") from None
    if timm.is_model(name.removeprefix("timm/")):
        return _timm(timm, name.removeprefix("timm/"), pretrained)
    similar = difflib.get_close_matches(name, {*own, *timm.list_models()})
    hint = f" Similar names: {', '.join(similar)}." if similar else ""
    raise UsageError(f"neither torchvision nor timm has an image or video model named {name!r}.{hint}")


def _create(name: str, create: Callable[[], nn.Module]) -> nn.Module:
    try:
        return create()
    except Exception as error:  # a download fails in as many ways as there are HTTP libraries
        raise UsageError(f"cannot load {name}: {error}") from None


def _torchvision(models: ModuleType, name: str, pretrained: bool) -> Network:
    builder, weights = models.get_model_builder(name), models.get_model_weights(name).DEFAULT
    settings = {"weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:  # which would be downloaded by default
        settings["weights_backbone"] = None
    preprocess = weights.transforms()
    size = (getattr(preprocess, "crop_size", None) or preprocess.resize_size)[0]
    frames = (_VIDEO_FRAMES,) if name in models.list_models(models.video) else ()
    labels = weights.meta["categories"] if pretrained else ()
    return Network(
        _create(name, lambda: builder(**settings)),
        "torchvision",
        (3, *frames, size, size),
        preprocess,
        labels,
    )


def _timm(timm: ModuleType, name: str, pretrained: bool) -> Network:
    model = _create(name, lambda: timm.create_model(name, pretrained=pretrained))
    config = timm.data.resolve_model_data_config(model)
    subset = timm.data.infer_imagenet_subset(model) if pretrained else None
    descriptions = timm.data.ImageNetInfo(subset).label_descriptions() if subset else ()
    labels = [description.partition(",")[0] for description in descriptions]
    return Network(model, "timm", tuple(config["input_size"]), timm.data.create_transform(**config), labels)
