"""Each section of docs/integrations.md runs as written, and what it claims is so.

The libraries patch PyTorch and set global state, so they run in other processes. A group shares its imports.
"""

import importlib.util
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from manual import INTEGRATIONS, examples
from processes import ROOT, python

_, *_PARTS = re.split(r"^## (.+)", INTEGRATIONS.read_text(encoding="utf-8"), flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[::2], map(examples, _PARTS[1::2]), strict=True))

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "true"}
PREAMBLE = """
import copy, sys, torch, torch_miconv as mc
from unittest import mock
from reference import assert_close
from torch_miconv.comparison import measuring

measuring.TIMING_SECONDS = 0
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)

def stay_offline(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"), arguments
sys.addaudithook(stay_offline)

def names_of(call):
    for _ in range(2):  # Dynamo's traces would show in the profile
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}

def assert_ours(call, fused=()):
    names = names_of(call)
    assert any(name.startswith("miconv::") for name in names)
    assert not (stock := names & {f"aten::{name}" for name in ("convolution", *fused)}), stock
"""

# For each section: the libraries that it needs, and what is checked after each of its examples.
CHECKS = {
    "diffusers": (
        "diffusers peft",
        """
        torch.set_grad_enabled(False)
        assert_ours(lambda: vae.decode(latents))
        with mc.reverted(vae):
            assert_close(adapted, vae.decode(latents).sample)
        assert not torch.allclose(adapted, plain, atol=1e-2)
        for edit in ("merge", "unmerge"):
            for layer in vae.modules():
                getattr(layer, edit, lambda: None)()
            for _ in range(3):
                assert_close(vae.decode(latents).sample, adapted)
        vae.unload_lora()
        assert_close(vae.decode(latents).sample, plain)
        """,
    ),
    "transformers": (
        "transformers",
        """
        assert_ours(lambda: model(pixel_values=pixels), ["batch_norm"])
        stock = AutoModel.from_pretrained("resnet")
        assert stock.config.architectures == ["ResNetModel"]
        assert_close(features, stock(pixel_values=pixels).last_hidden_state)
        """,
    ),
    "MONAI": (
        "monai",
        """
        with mc.reverted(model):
            windows = sliding_window_inference(scan.as_tensor(), (16, 16, 16), 1, model)
            assert_close(logits.as_tensor(), windows)
            expected = model(scan.as_tensor())
        scan.meta["patient"] = 7
        assert_ours(lambda: model(scan))
        assert_ours(lambda: model(scan.as_tensor()))
        assert type(model(scan)) is MetaTensor and model(scan).meta["patient"] == 7
        assert_close(model(scan).as_tensor(), expected)
        """,
    ),
    "Ultralytics": (
        "ultralytics",
        """
        assert_ours(lambda: yolo.predict(images), ["batch_norm", "silu", "silu_"])
        stock, features = YOLO("yolo11n.yaml"), []  # with random weights, the head gives only its biases
        stock.model.load_state_dict(yolo.model.state_dict())
        stock.predict(images)
        for each in (yolo, stock):
            each.predictor.model.model.model[-2].register_forward_hook(lambda m, x, y: features.append(y))
            each.predict(images)
        assert features[1].any()
        assert_close(*features)
        """,
        """
        images = images.to(yolo.trainer.device)
        assert_ours(lambda: yolo.trainer.model.train()(images.repeat(2, 1, 1, 1)), ["batch_norm"])
        assert yolo.trainer.tloss is not None and yolo.trainer.loss.isfinite()
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(yolo.trainer.last)
        assert needed and not [name for name in needed if "miconv" in name]
        """,
    ),
    "timm": (
        "timm",
        """
        assert_ours(lambda: model(images), ["batch_norm"])
        for ours, stock in zip(pyramid, mc.revert(model)(images), strict=True):
            assert_close(ours, stock)
        """,
    ),
    "Lightning": (
        "lightning",
        """
        images = torch.rand(4, 3, 8, 8)
        assert_ours(lambda: model.training_step(images), ["batch_norm"])
        assert trainer.global_step == 8 and model.training_step(images) < Denoiser().training_step(images)
        with mock.patch.object(mc, "fuse", lambda model: model):
            stock = Denoiser.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
        assert type(stock.net[0]) is nn.Conv2d
        assert_close(model.net(images), stock.net(images))
        """,
    ),
    "Tools that look for exact types": (
        "ptflops captum",
        """
        from captum.attr import LayerGradCam, Saliency

        stock = mc.revert(copy.deepcopy(model))
        count = lambda model: ptflops.get_model_complexity_info(model, (3, 8, 8), as_strings=False)[0]
        assert operations == count(stock) > 8 * 27 * 36 > count(copy.deepcopy(model))
        assert relevance.any() and torch.equal(relevance, LRP(stock).attribute(images, target=(0, 0, 0)))
        for tool in (Saliency, lambda model: LayerGradCam(model, model[0])):
            assert_close(*(tool(each).attribute(images, target=(0, 0, 0)) for each in (model, stock)))
        assert_ours(lambda: model(images), ["relu"])
        try:
            LRP(model).attribute(images, target=(0, 0, 0))
        except TypeError as error:
            assert "no rule" in str(error)
        else:
            raise AssertionError("LRP knows our modules")
        """,
    ),
}
GROUPS = [
    ("diffusers", "transformers", "MONAI", "timm"),
    ("Lightning", "Tools that look for exact types"),
    ("Ultralytics",),
]


def detection_data(folder):
    """Also the font that Ultralytics would download."""
    import matplotlib
    from PIL import Image

    for kind in ("images", "labels", "Ultralytics"):
        (folder / kind).mkdir()
    for index in range(4):
        Image.effect_noise((64, 64), 50).convert("RGB").save(folder / f"images/{index}.jpg")
        (folder / f"labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (folder / "data.yaml").write_text("path: .\ntrain: images\nval: images\nnames: [thing]\n")
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, folder / "Ultralytics/Arial.ttf")


def test_each_section_is_in_a_group():
    assert sorted(title for group in GROUPS for title in group) == sorted(SECTIONS)


@pytest.mark.parametrize(
    "titles", [GROUPS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in GROUPS[1:])], ids=",".join
)
def test_sections(titles, tmp_path, empty_database):
    lines = [PREAMBLE]
    for title in titles:
        libraries, *checks = CHECKS[title]
        if missing := [name for name in libraries.split() if not importlib.util.find_spec(name)]:
            pytest.skip(f"needs {' and '.join(missing)}")
        steps = zip(SECTIONS[title], map(textwrap.dedent, checks), strict=True)
        source = "".join(example + check for example, check in steps)
        (tmp_path / f"{title} example").write_text(source, encoding="utf-8")  # for tracebacks
        lines.append(
            f"with torch.enable_grad(): exec(compile({source!r}, '{title} example', 'exec'), {{**vars()}})"
        )
    if "Ultralytics" in titles:
        detection_data(tmp_path)
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *sys.path])
    python("-c", "\n".join(lines), cwd=tmp_path, PYTHONPATH=path, YOLO_CONFIG_DIR=str(tmp_path), **OFFLINE)
