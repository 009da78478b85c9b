"""`reverted`, ONNX, and the tools that cannot work with our modules."""

import copy
import io
import sys
import warnings
from types import ModuleType

import pytest
import torch
from networks import FAMILIES, is_fused, lively, operators
from processes import python
from reference import assert_close, reference
from torch import nn
from torch.nn.utils import parametrizations

import torch_miconv as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def network():
    inner = nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.SiLU())
    layers = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), inner, nn.Conv2d(4, 2, 1))
    return lively(nn.Sequential(*layers)).eval()


def types_of(model):
    return [type(module) for module in model.modules()]


def image(device="cpu"):
    return torch.randn(2, 3, 8, 8, device=device)


@torch.no_grad()
def test_the_model_is_stock_inside_and_as_it_was_afterwards(device):
    stock, x = network().to(device), image(device)
    model = mc.fuse(copy.deepcopy(stock), freeze=True, exclude=["4"])
    before = [operators(model, x) for _ in range(4)][-1], types_of(model), mc.report(model)
    with pytest.raises(KeyError), mc.reverted(model) as same:
        with mc.reverted(model):
            pass
        assert same is model and types_of(model) == types_of(stock)
        assert operators(model, x) == operators(stock, x) != before[0]
        raise KeyError
    assert (operators(model, x), types_of(model), mc.report(model)) == before


@torch.no_grad()
def test_edits_made_inside_are_kept(device):
    model, other, x = mc.fuse(network().to(device), freeze=True), network().to(device), image(device)
    for _ in range(3):
        model(x)
    with mc.reverted(model):
        model.load_state_dict(other.state_dict())
    assert_close(model(x), reference(other, x))
    with mc.reverted(model):
        parametrizations.weight_norm(model[0])
        model[2] = other[2] = nn.Tanh()
    assert_close(model(x), reference(other, x))
    assert isinstance(model[0], mc.Conv2d) and is_fused(model, x)


@pytest.mark.parametrize("called_inside", [False, True])
def test_a_lazy_convolution_is_ours_afterwards(called_inside):
    conv = mc.convert(nn.LazyConv2d(4, 3))
    with mc.reverted(conv):
        if called_inside:
            conv(image())
            assert type(conv) is nn.Conv2d
    conv(image())
    assert type(conv) is mc.Conv2d


def test_what_is_saved_inside_loads_without_the_package(tmp_path):
    model, x = mc.fuse(network(), freeze=True, exclude=["4"]), image()
    with torch.no_grad():
        torch.save((x, [model(x) for _ in range(3)][-1]), tmp_path / "data")
    with mc.reverted(model):
        torch.save(model, tmp_path / "pickle")
        torch.jit.script(model).save(tmp_path / "script")
        torch.jit.trace(model, x).save(tmp_path / "trace")
        torch.export.save(torch.export.export(model, (x,)), tmp_path / "program.pt2")
    program = """if True:
        import sys, torch
        sys.modules["torch_miconv"] = None
        x, y = torch.load("data")
        models = [torch.load("pickle", weights_only=False), *map(torch.jit.load, ("script", "trace"))]
        for model in (*models, torch.export.load("program.pt2").module()):
            print(torch.allclose(model(x), y, atol=1e-5))
    """
    assert python("-c", program, cwd=tmp_path).split() == ["True"] * 4


def block():
    return lively(nn.Sequential(mc.FusedConv(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), "relu"))).eval()


@pytest.mark.parametrize(
    "make",
    [
        lambda: mc.convert(network()),
        lambda: mc.fuse(network()),
        lambda: mc.fuse(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())),
        block,
    ],
)
def test_script_names_the_way_out_and_changes_nothing(make):
    types = types_of(model := make())
    with pytest.raises(RuntimeError, match=r"inside `with torch_miconv\.reverted"):
        torch.jit.script(model)
    assert types_of(model) == types


@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_quantizing_an_exported_program_warns(rewrite, monkeypatch):
    """torchao may be imported after the export. Its calibration then runs the program."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*quantization")
        program = torch.export.export(rewrite(network()), (image(),)).module()
    monkeypatch.setitem(sys.modules, "torchao.quantization.pt2e", ModuleType("pt2e"))
    with pytest.warns(UserWarning, match="quantization passes over.*revert"):
        program(image())


def to_onnx(model, x, route):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    if route == "torchscript":
        torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        return onnx.load_from_string(file.getvalue())
    if route != "direct":
        model = torch.export.export(model, (x,), strict=route == "strict program")
    return torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto


def run_onnx(proto, x):
    runtime = pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    session = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": x.cpu().numpy()})[0]).to(x.device)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["direct", "torchscript"])
def test_onnx_of_a_fused_model_is_that_of_stock(device, route):
    stock, x = lively(FAMILIES["unet"]()).to(device).eval(), image(device)
    model = mc.fuse(copy.deepcopy(stock), freeze=True)
    with torch.no_grad():
        expected = [model(x) for _ in range(3)][-1]
        ours, theirs = to_onnx(model, x, route), to_onnx(stock, x, route)
    assert [node.op_type for node in ours.graph.node] == [node.op_type for node in theirs.graph.node]
    assert_close(run_onnx(ours, x), expected)
    assert is_fused(model, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("make", "route"),
    [
        (block, "direct"),
        (block, "torchscript"),
        (lambda: mc.convert(network()), "program"),
        (lambda: mc.fuse(network()), "strict program"),
    ],
)
def test_onnx_of_a_block_and_of_an_exported_program(device, make, route):
    model, x = make().to(device), image(device)
    assert_close(run_onnx(to_onnx(model, x, route), x), model(x))


@pytest.mark.slow
def test_aot_inductor_says_what_its_package_needs(tmp_path):
    model, x = mc.fuse(network()), image()
    compile, load = torch._inductor.aoti_compile_and_package, torch._inductor.aoti_load_package
    with pytest.warns(UserWarning, match=r"after `import torch_miconv`.*reverted"):
        path = compile(torch.export.export(model, (x,)), package_path=str(tmp_path / "ours.pt2"))
    assert_close(load(path)(x), model(x))
    with mc.reverted(model), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*torch_miconv")
        compile(torch.export.export(model, (x,)), package_path=str(tmp_path / "stock.pt2"))
    torch.save((x, model(x).detach()), tmp_path / "data")
    program = """if True:
        import sys, torch, torch._inductor.codecache
        sys.modules["torch_miconv"] = None
        x, y = torch.load("data")
        print(torch.allclose(torch._inductor.aoti_load_package("stock.pt2")(x), y, atol=1e-5))
    """
    assert python("-c", program, cwd=tmp_path).split() == ["True"]
