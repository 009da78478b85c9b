"""Trained weights have ranges that random ones lack. A fused model must be as close to float64 as stock."""

import copy

import pytest
import torch
from networks import operators
from reference import assert_close, relative_error
from sklearn import datasets
from torch import nn
from torch.nn import functional as F

import torch_miconv as mc

pytestmark = pytest.mark.slow


def downloaded(repository, *files):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return [hf_hub_download(repository, file) for file in files][-1]
    except LocalEntryNotFoundError as error:  # the hub is out of reach, and its cache lacks them
        pytest.skip(f"cannot download the weights: {error}")


def pretrained(cls, repository):
    downloaded(repository, "config.json")
    return cls.from_pretrained(repository)


def photo(height, width):
    """From -1 to 1."""
    pixels = torch.tensor(datasets.load_sample_images().images[0]).permute(2, 0, 1)[None] / 127.5 - 1
    return F.interpolate(pixels, (height, width), mode="area").contiguous()


def chirp(samples):
    time = torch.arange(samples) / 16000
    return (torch.sin(900 * time * (1 + 3 * time)) * torch.sin(20 * time) + 0.02 * torch.randn(samples))[None]


@torch.no_grad()
def assert_agrees(stock, call, inputs, device, absent):
    """The operators that are `absent` are among those that stock runs."""
    stock = stock.to(device).eval()
    exact = copy.deepcopy(stock).double()
    for freeze in (False, True):
        model = mc.fuse(copy.deepcopy(stock), freeze=freeze)
        for x in (each.to(device) for each in inputs):
            expected = call(exact, x.double())
            bound = max(1e-5, 2 * relative_error(call(stock, x), expected))
            for _ in range(3):  # by the third call, launches are replayed
                assert_close(call(model, x), expected, bound)
        absent = {"aten::convolution", *absent}
        assert absent <= set(operators(call, stock, x)) and absent.isdisjoint(operators(call, model, x))
    return model


def test_a_detector_with_frozen_norms(device):
    from transformers import DetrForObjectDetection

    detector = pretrained(DetrForObjectDetection, "facebook/detr-resnet-50")
    photos = [photo(96, 128), photo(128, 160)]
    model = assert_agrees(detector, lambda model, x: model(x).logits, photos, device, [])
    assert mc.report(model).partition("\n\n")[2].count("fused: conv + scale + add") == 53


def test_a_speech_models_feature_encoder(device):
    from transformers import Wav2Vec2Model

    encoder = pretrained(Wav2Vec2Model, "facebook/wav2vec2-base-960h").feature_extractor
    assert_agrees(
        encoder,
        lambda model, x: model(x),
        [chirp(8000), chirp(11000)],
        device,
        ["aten::group_norm", "aten::gelu"],
    )


def test_a_transcribers_stem(device):
    from transformers import WhisperFeatureExtractor, WhisperModel

    encoder = pretrained(WhisperModel, "openai/whisper-tiny").encoder
    del encoder.layers[:]
    mels = WhisperFeatureExtractor()(chirp(48000)[0], sampling_rate=16000, return_tensors="pt").input_features
    assert_agrees(encoder, lambda model, x: model(x).last_hidden_state, [mels], device, ["aten::gelu"])


def test_a_vae_there_and_back(device):
    from diffusers import AutoencoderKL

    def call(vae, x):
        return vae.decode(vae.encode(x).latent_dist.mode()).sample

    vae, x = pretrained(AutoencoderKL, "stabilityai/sd-vae-ft-mse"), photo(48, 64)
    assert_agrees(vae, call, [x], device, ["aten::group_norm", "aten::silu"])
    with torch.no_grad():
        assert relative_error(call(mc.fuse(vae), x.to(device)), x.to(device)) < 0.3


class Vocoder(nn.Module):
    """The HiFi-GAN that ends a voice of Piper's, under the names that its weights have."""

    def __init__(self):
        super().__init__()
        self.conv_pre, self.conv_post = nn.Conv1d(192, 256, 7, 1, 3), nn.Conv1d(32, 1, 7, 1, 3, bias=False)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for width, stride in ((128, 8), (64, 8), (32, 4)):
            self.ups.append(nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2))
            for size, dilations in ((3, (1, 2)), (5, (2, 6)), (7, (3, 12))):
                convs = (nn.Conv1d(width, width, size, 1, size // 2 * each, each) for each in dilations)
                self.resblocks.append(nn.ModuleDict({"convs": nn.ModuleList(convs)}))

    def forward(self, x):
        x = self.conv_pre(x)
        for level, up in enumerate(self.ups):
            x, branches = up(F.leaky_relu(x, 0.1)), []
            for index in range(3):
                y = x
                for conv in self.resblocks[3 * level + index].convs:
                    y = conv(F.leaky_relu(y, 0.1)) + y
                branches.append(y)
            x = (branches[0] + branches[1] + branches[2]) / 3
        return torch.tanh(self.conv_post(F.leaky_relu(x)))


def test_a_vocoder(device):
    import onnx

    file = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    stored, vocoder = {each.name: each for each in onnx.load(file).graph.initializer}, Vocoder()
    vocoder.load_state_dict(
        {
            name: torch.tensor(onnx.numpy_helper.to_array(stored[f"dec.{name}"]))
            for name in vocoder.state_dict()
        }
    )
    latents = [torch.randn(1, 192, frames) for frames in (20, 31)]
    assert_agrees(vocoder, lambda model, x: model(x), latents, device, ["aten::tanh", "aten::leaky_relu"])
