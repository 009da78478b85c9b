"""torch.compile of converted and fused models, and of stock ones through the backend."""

import copy
import gc
import weakref

import pytest
import torch
import torchvision
from graphs import Capture, declared_backend, has_stock_layers
from networks import FAMILIES, assert_same_state, flattened, is_fused, lively, train_step
from reference import assert_close, reference, relative_error
from test_fuse import Block
from test_fuse_traps import TRAPS, assert_alike, build
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_miconv as mc
from torch_miconv.chain.encoding import decode
from torch_miconv.rewrite.capture.survey import trace_with_tensors
from torch_miconv.rewrite.graph.matcher import find_chains

ROUTES = {"converted": mc.convert, "fused": mc.fuse, "backend": lambda model: model}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(route, stock, inductor=False, **arguments):
    """The model, its compiled form, and the graphs of that."""
    model, capture = ROUTES[route](copy.deepcopy(stock)), Capture(lower=route == "backend")
    backend = capture if not inductor else declared_backend() if route == "backend" else "inductor"
    return model, torch.compile(model, backend=backend, fullgraph=True, **arguments), capture


def assert_trains_and_infers_alike(model, run, stock, x, bound):
    y, expected = train_step(run, x), train_step(stock, x)
    assert_close(y, expected, bound)
    assert y.stride() == expected.stride()
    assert_same_state(model, stock, bound)
    with torch.no_grad():
        assert_close(run.eval()(x), stock.eval()(x), bound)


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_compiles_into_one_graph_of_our_operators(device, route):
    stock = lively(Block()).to(device, torch.float64)
    model, run, capture = compiled(route, stock)
    assert_trains_and_infers_alike(model, run, stock, torch.randn(2, 4, 5, 5, device=device).double(), 1e-10)
    counts = capture.counts()
    assert len(capture.graphs) == 3  # forward, backward and inference
    expected = {"converted": (4, 0, 0), "fused": (0, 4, 0), "backend": (0, 2, 1)}[route]
    assert (
        tuple(counts[f"miconv.{name}"] for name in ("conv_forward", "stage_forward", "_stretch")) == expected
    )
    assert not any(name.startswith("aten.conv") for name in counts)
    assert route == "converted" or not has_stock_layers(counts)


@pytest.mark.parametrize("route", ROUTES)
def test_a_third_size_does_not_recompile(device, route):
    up = nn.Sequential(nn.ConvTranspose2d(4, 4, 3, 2), nn.Conv2d(4, 2, 3, 2))
    stock = lively(nn.Sequential(Block(), up)).to(device, torch.float64)
    model, run, capture = compiled(route, stock, dynamic=True)
    for shape in ((2, 4, 5, 6), (3, 4, 8, 7), (5, 4, 9, 12)):
        x = torch.randn(shape, device=device, dtype=torch.float64)
        assert_close(train_step(run, x), train_step(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)
    assert len(capture.graphs) == 2
    assert route == "converted" or not {"aten.leaky_relu", "aten.hardtanh"} & set(capture.counts())


@pytest.mark.parametrize("route", ["fused", "backend"])
def test_tensors_stay_channels_last_between_our_operators(device, route):
    _, run, capture = compiled(route, nn.Sequential(Block(), Block()).to(device).eval())
    with torch.inference_mode():
        assert run(torch.randn(2, 4, 5, 5, device=device)).is_contiguous()
    for node in capture.graphs[0].nodes:
        if node.target is torch.ops.miconv.stage_forward.default:
            assert decode(*node.args)[-1] is True
    copies = [node for node in capture.graphs[0].nodes if node.target is torch.ops.aten.clone.default]
    assert not any(node.args[0] in copies for node in copies)


@pytest.mark.parametrize("route", ROUTES)
def test_compiled_models_follow_autocast(device, route):
    stock, x = lively(Block()).to(device), torch.randn(2, 4, 5, 5, device=device)
    model, run, _ = compiled(route, stock)
    exact = reference(stock, x)
    with torch.autocast(device, torch.bfloat16):
        y, plain = run(x), stock(x)
    y.sum().backward()
    assert y.dtype == plain.dtype and model.conv.weight.grad.dtype == torch.float32
    assert_close(y, exact, 2 * relative_error(plain, exact))


def test_a_compiled_fused_model_follows_modes_and_edits():
    stock, x = lively(Block()).double(), torch.randn(2, 4, 5, 5).double()
    model, run, capture = compiled("fused", stock)
    for edit in (nn.Module.eval, nn.Module.train, nn.Module.eval, lambda m: setattr(m.norm, "eps", 0.5)):
        edit(model), edit(stock)
        with torch.no_grad():
            assert_close(run(x), stock(x), 1e-10)
    assert len(capture.graphs) == 3 and not has_stock_layers(capture.counts())


@pytest.mark.parametrize("family", ["resnet", "timm_mobilenet_v3", "densenet", "unet"])
def test_the_matcher_finds_the_same_chains_in_both_kinds_of_graph(family):
    def summary(graph):
        """But for timm's padding, which the tracer keeps as one call since it reads the input's size."""
        chains = (match.chain for match in find_chains(graph))
        return [[(name, values.get("mode")) for name, values in chain if name != "Pad"] for chain in chains]

    found = []
    stock = FAMILIES[family]()
    traced = summary(trace_with_tensors(mc.fuse(copy.deepcopy(stock))).graph)
    backend = lambda module, inputs: found.append(summary(module.graph)) or module.forward  # noqa: E731
    torch.compile(stock, backend=backend, fullgraph=True)(torch.randn(2, 3, 16, 16))
    assert found == [traced] and len(traced) > 5


@pytest.mark.parametrize(
    "name",
    ["added_into_the_input", "added_into_an_alias", "activated_with_no_assignment", "norm_used_twice",
     "statistics_read_before_the_add", "without_grad", "broadcasting_add", "add_to_another_layout"],
)  # fmt: skip
def test_the_backend_avoids_the_traps(name):
    _, stock = build(TRAPS[name])
    model = copy.deepcopy(stock)
    model.compile(backend=Capture(lower=True), fullgraph=True)
    assert_alike(model, stock)


def test_a_fused_model_survives_graph_breaks():
    model, stock = build(lambda self, x: self.other(self.branching(self.head(x).relu() - 0.4)).relu())
    model.compile(backend=(capture := Capture()))
    assert_alike(model, stock)
    assert not has_stock_layers(capture.counts())


@pytest.mark.parametrize("route", ["fused", "backend"])
def test_a_checkpointed_block_compiles(route):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    stock, x = lively(Checkpointed(Block())).double().eval(), torch.randn(2, 4, 5, 5).double()
    model, run, capture = compiled(route, stock)
    assert_close(train_step(run, x), train_step(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)
    assert not has_stock_layers(capture.counts())


@pytest.mark.parametrize("function", [torch.conv2d, mc.functional.conv2d])
def test_no_input_channels_give_no_output_channels(function):
    tensors = torch.randn(2, 0, 6, 6), torch.randn(4, 0, 3, 3), torch.randn(4)
    run = torch.compile(lambda *given: function(*given).relu(), backend=Capture(lower=True), fullgraph=True)
    assert run(*tensors).shape == torch.conv2d(*tensors).shape


@pytest.mark.parametrize("route", ["fused", "backend"])
def test_no_reference_cycle_holds_a_steps_tensors(route):
    """They would wait for the garbage collector, which CUDA graphs do not allow."""
    _, run, _ = compiled(route, Block())
    for size in (5, 6):
        train_step(run, torch.randn(2, 4, size, size))
    gc.collect()
    gc.disable()
    try:
        train_step(run, x := torch.randn(2, 4, 7, 7))
        x = weakref.ref(x)
        assert x() is None
        assert not [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (2, 4, 7, 7)]
    finally:
        gc.enable()


def test_the_backend_takes_a_converted_model():
    _, run, capture = compiled("backend", mc.convert(Block()).eval())
    run(torch.randn(2, 4, 5, 5))
    assert capture.counts()["miconv.stage_forward"] == 2 and not has_stock_layers(capture.counts())


def test_the_backend_runs_inductor_and_changes_no_setting(device):
    stock = lively(Block()).to(device).eval()
    x, before = torch.randn(2, 4, 5, 5, device=device), torch._inductor.config.get_config_copy()
    _, run, _ = compiled("backend", stock, inductor=True, options={"epilogue_fusion": False})
    with torch.no_grad():
        assert_close(run(x), reference(stock, x))
        assert run(x).stride() == stock(x).stride() and is_fused(run, x)
    assert torch._inductor.config.get_config_copy() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("route", ["fused", "backend"])
def test_reduce_overhead_replays_cuda_graphs(route):
    stock = lively(Block()).cuda()
    model, run, _ = compiled(route, stock, inductor=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        model.zero_grad(), stock.zero_grad()
        x = torch.randn(2, 4, 5, 5, device="cuda")
        assert_close(train_step(run, x), train_step(stock, x), 1e-4)
        assert_same_state(model, stock, 1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["fused", "backend"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_whole_models_match_through_inductor(device, name, route):
    stock = lively(torchvision.models.get_model(name, num_classes=5)).to(device, torch.float64)
    if name == "mobilenet_v2":
        stock.classifier[0].p = 0.0  # Inductor draws other random numbers
    model, run, _ = compiled(route, stock, inductor=True)
    x = torch.randn(4, 3, 64, 64, device=device, dtype=torch.float64)
    assert_trains_and_infers_alike(model, run, stock, x, 1e-7)
    assert is_fused(train_step, run.train(), x)


def diffusers_unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        8, layers_per_block=1, block_out_channels=(8, 16), norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    return model, (torch.randn(1, 3, 8, 8), torch.tensor([3]))


def whisper_encoder():
    whisper = pytest.importorskip("transformers.models.whisper.modeling_whisper")
    config = whisper.WhisperConfig(
        num_mel_bins=8, d_model=16, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=16,
        max_source_positions=10,
    )  # fmt: skip
    return whisper.WhisperEncoder(config), (torch.randn(2, 8, 20),)


@pytest.mark.slow
@pytest.mark.parametrize("make", [diffusers_unet, whisper_encoder])
def test_models_that_fuse_cannot_trace_match_through_the_backend(device, make):
    stock, inputs = make()
    stock, inputs = stock.to(device).eval(), [tensor.to(device) for tensor in inputs]
    _, run, _ = compiled("backend", stock, inductor=True)
    with torch.no_grad():
        assert_close(flattened(run(*inputs).values()), flattened(stock(*inputs).values()), 1e-5)
        assert is_fused(run, *inputs)
