"""`report` says what ran, and its summary stays short."""

import copy

import pytest
import torch
from graphs import declared_backend
from networks import operators
from test_capture import Checked, Outer
from torch import nn

import torch_miconv as mc
from torch_miconv.rewrite import backend


class Block(Checked):
    def forward(self, x, shortcut=None):
        return self.act(self.norm(self.conv(self.stem(x))) + (x if shortcut is None else shortcut))


def image(device="cpu"):
    return torch.randn(2, 4, 5, 5, device=device)


def rows(model):
    return [tuple(line.split(None, 1)) for line in mc.report(model).partition("\n\n")[2].splitlines()]


BLOCK = [
    ("stem.0", "fused: conv + batch norm + clipped_relu"),
    ("conv", "fused: conv + batch norm + add + leaky_relu"),
]


@pytest.fixture
def compile(monkeypatch):
    """The backend, without the wait for Inductor."""
    torch.compiler.reset()
    monkeypatch.setattr(backend, "compile_fx", lambda module, *args, **kwargs: module.forward)
    return lambda model: torch.compile(model, backend=declared_backend())


def test_the_summary_groups_patterns_and_reasons(device):
    model = mc.fuse(nn.Sequential(Block(), Block(), Block(), nn.Conv2d(4, 4, 1)).to(device), exclude=["1"])
    model(image(device))
    summary = mc.report(model, details=False)
    assert summary.splitlines() == [
        "5 of 7 convolutions converted; fused: 4 of 6 norms, 2 adds, 4 activations",
        "This is what the latest call ran.",
        "Fused:",
        "     2  conv + batch norm + clipped_relu",
        "     2  conv + batch norm + add + leaky_relu",
        "Not fused:",
        "     4  excluded (1.stem.0, ...)",
        "        Call fuse again without that name in `exclude`.",
        "     1  a convolution has nothing to fuse with (3)",
        "        Nothing to do.",
    ]
    assert mc.report(model).startswith(summary + "\n\n") and len(rows(model)) == 9


def test_it_is_a_forecast_until_the_first_call():
    model = mc.fuse(Checked())
    assert "forecast" in mc.report(model) and "its first call decides" in mc.report(model)
    model(image())
    assert "forecast" not in mc.report(model) and rows(model) == [("Checked", "fused: scale + add"), *BLOCK]


def test_it_follows_the_arguments_of_the_latest_call():
    class Optional(Block):
        def forward(self, x, deep=False):
            return self.norm(self.conv(x)) if deep else self.stem(x)

    model = mc.fuse(Optional())
    for deep in (True, False, True):
        model(image(), deep=deep)
        ran, idle = ("conv", "stem.0") if deep else ("stem.0", "conv")
        assert dict(rows(model))[ran].startswith("fused") and "fused:" not in dict(rows(model))[idle][:6]
        assert "1 of 2 norms" in mc.report(model)


def test_a_part_that_was_called_by_itself_is_all_that_ran():
    model = mc.fuse(Block())
    model.stem(image())
    assert rows(model)[0] == BLOCK[0]
    assert rows(model)[1] == ("conv", "converted; not fused: the forward of Block has not been called")


def test_an_input_that_the_kernels_do_not_take_is_named():
    class Tagged(torch.Tensor):
        pass

    model = mc.fuse(Block())
    assert "aten::batch_norm" in operators(model, image().as_subclass(Tagged))
    assert "0 of 2 norms" in mc.report(model) and "kernels do not take" in mc.report(model)


def test_the_stock_solver_is_named():
    with mc.options(solvers=["torch", "naive"]):
        assert "`torch` solver" in mc.report(mc.convert(Block()))
    assert "`torch` solver" not in mc.report(mc.convert(Block()))


def test_no_summary_has_over_40_lines():
    def noisy(index):
        forward = lambda self, x: self[0](x) if x.sum().item() else x  # noqa: E731
        return type(f"Odd\n{index}", (nn.Sequential,), {"forward": forward})(nn.Conv2d(4, 4, 1))

    activations = (nn.ReLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.Mish, nn.ELU, nn.Hardswish)
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 1), norm(4), activation())
        for activation in activations
        for norm in (nn.BatchNorm2d, nn.Identity)
    ]
    model = mc.fuse(nn.ModuleList([*blocks, *map(noisy, range(12))]))
    with mc.options(solvers=["torch", "naive"]):
        lines = mc.report(model, details=False).splitlines()
    assert len(lines) == 40 and "     3  in 3 other patterns" in lines
    assert lines[-1] == "     2  for 2 other reasons"


@pytest.mark.parametrize("rewrite", [lambda model: model, mc.convert, mc.fuse])
def test_the_backend_is_reported(device, compile, rewrite):
    model = rewrite(Block().to(device))
    (compiled := compile(model))(image(device))
    assert rows(model) == rows(compiled) == BLOCK
    assert mc.report(model).startswith("2 of 2 convolutions converted; fused: 2 of 2 norms, 1 adds")
    assert rows(model.stem) == [("0", BLOCK[0][1])] or rewrite is mc.fuse


def test_modules_that_share_a_compiled_graph_are_reported_once_they_have_run(compile):
    first, second = Block(), Block()
    compile(first)(image())
    assert rows(first) == BLOCK and "0 of 2 convolutions" in mc.report(second)
    with torch.compiler.set_stance("fail_on_recompile"):
        compile(second)(image())
    assert rows(second) == BLOCK and "compile backend" in mc.report(second)
    assert "0 of 2 convolutions" in mc.report(copy.deepcopy(second))


def test_the_backend_is_reported_across_graph_breaks(compile):
    class Broken(Outer):
        def forward(self, x):
            y = self.first(x).relu()
            return self.inner(y) if y.sum() >= 0 else self.unused(y)

    model = Broken(Block())
    model.unused = nn.Conv2d(4, 4, 1)
    compile(model)(image())
    assert rows(model) == [
        ("first", "fused: conv + relu"),
        *((f"inner.{name}", text) for name, text in BLOCK),
        ("unused", "stock: no compiled graph has run it"),
    ]


def test_the_backend_does_not_count_an_add_that_runs_by_itself(compile):
    compile(model := Block())(image(), shortcut=image().double())
    assert " 0 adds" in mc.report(model) and "no further, as its add" in mc.report(model)


@pytest.mark.slow
def test_the_backend_is_reported_with_inductor(device):
    torch.compiler.reset()
    torch.compile(model := Block().to(device), backend=declared_backend())(image(device)).sum().backward()
    assert rows(model) == BLOCK
