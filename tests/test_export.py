"""torch.export and tracing."""

import copy
import io

import pytest
import torch
from graphs import has_stock_layers, operator_counts
from networks import assert_same_state, is_fused, lively, train_step
from reference import assert_close, reference
from test_fuse import Block

import torch_miconv as mc


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_an_exported_program_is_saved_loaded_and_takes_other_sizes(device, rewrite, strict):
    stock = lively(Block()).to(device).eval()
    sizes = (
        {0: torch.export.Dim("batch", max=1024), 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},
    )
    example = (torch.randn(2, 4, 5, 6, device=device),)
    program = torch.export.export(rewrite(copy.deepcopy(stock)), example, dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded, x = torch.export.load(file), torch.randn(3, 4, 9, 4, device=device)
    assert operator_counts(loaded.graph)["miconv.chain" if rewrite is mc.fuse else "miconv.convolution"] == 2
    for each in (loaded, loaded.run_decompositions()):
        assert_close(each.module()(x), reference(stock, x))
        if rewrite is mc.fuse:
            assert not has_stock_layers(operator_counts(each.graph)) and is_fused(each.module(), x)


def test_an_exported_program_trains(device):
    stock, x = lively(Block()).to(device, torch.float64), torch.randn(2, 4, 5, 5, device=device).double()
    module = torch.export.export(mc.fuse(copy.deepcopy(stock), freeze=True), (x,)).module()
    assert_close(train_step(module, x), train_step(stock, x), 1e-10)
    assert_same_state(module, stock, 1e-10)


@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_an_exported_program_gives_tangents(rewrite):
    stock, x = lively(Block()).double().eval(), torch.randn(2, 4, 5, 5).double()
    module = torch.export.export(rewrite(copy.deepcopy(stock)), (x,)).module()
    assert_close(torch.func.jvp(module, (x,), (x,))[1], torch.func.jvp(stock, (x,), (x,))[1], 1e-10)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse])
def test_a_jit_trace_records_our_operators(rewrite):
    stock, x = lively(Block()).eval(), torch.randn(3, 4, 6, 6)
    traced = torch.jit.trace(rewrite(copy.deepcopy(stock)), torch.randn(2, 4, 5, 5))
    assert "miconv::" in str(traced.inlined_graph)
    assert_close(traced(x), reference(stock, x))
