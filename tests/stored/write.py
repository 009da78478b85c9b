"""Writes what users store, with the torch_miconv that Python finds: `python tests/stored/write.py FOLDER`.

Run it once for each new format version, from the release that introduces it. Folder 1 is from commit 47645f9,
under PyTorch 2.14.1. Each result is checked against stock PyTorch before it is kept.
"""

import copy
import io
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))

from stored_networks import Network

import torch_miconv as mc
from torch_miconv import cli, fusion


def lively(model):
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def modules():
    """For each name: the module, its inputs, and stock's result."""
    for axes in (1, 2, 3):
        for kind in (f"Conv{axes}d", f"ConvTranspose{axes}d"):
            ours, stock = (getattr(source, kind)(2, 4, 2, stride=2) for source in (mc, nn))
            stock.load_state_dict(ours.state_dict())
            x = torch.randn(1, 2, *[4] * axes)
            yield kind, ours, (x,), stock(x)
    x = torch.randn(2, 4, 6, 6)
    activations = {
        "name": ("relu", F.relu),
        "module": (nn.SiLU(), F.silu),
        "op": (fusion.Activation("elu", alpha=0.5), lambda y: F.elu(y, 0.5)),
    }
    for name, (activation, function) in activations.items():
        conv, norm = nn.Conv2d(4, 4, 3, padding=1), lively(nn.BatchNorm2d(4)).eval()
        block = mc.FusedConv(conv, norm, activation, add_after_activation=name == "op")
        y = norm(conv(x))
        yield f"FusedConv_{name}", block, (x, x), function(y) + x if name == "op" else function(y + x)
    yield "FusedConv_reverted", mc.revert(copy.deepcopy(block)), (x, x), function(y) + x
    stock = lively(Network()).eval()
    for name, rewrite in {
        "converted": mc.convert,
        "fused": mc.fuse,
        "fused_in_part": lambda model: mc.fuse(model, exclude=["stem"]),
        "frozen": lambda model: mc.fuse(model, freeze=True),
    }.items():
        yield name, rewrite(copy.deepcopy(stock)), (x,), stock(x)


def plans():
    """For each name: the plan, its input and arguments, and stock's result."""
    x, residual, weight = torch.randn(2, 4, 5, 5), torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
    bias, scale, shift, mean, variance = torch.rand(5, 4).add(0.5).unbind()
    norm = {"scale": scale, "shift": shift}
    conv = fusion.Conv(weight.shape, padding=1)
    ops = (
        conv,
        fusion.Bias(),
        fusion.BatchNormInference(),
        fusion.Add(name="skip"),
        fusion.Activation("relu"),
    )
    given = {"weight": weight, "bias": bias, "mean": mean, "variance": variance, "skip_residual": residual}
    y = F.batch_norm(F.conv2d(x, weight, bias, padding=1), mean, variance, scale, shift)
    yield "inference", fusion.FusionPlan(*ops), x, given | norm, F.relu(y + residual)
    ops = (fusion.BatchNormTraining(running=False), fusion.Activation("leaky_relu", alpha=0.2))
    with torch.enable_grad():
        y = F.leaky_relu(
            F.batch_norm(leaf := x.clone().requires_grad_(), None, None, scale, shift, True), 0.2
        )
    yield "training", fusion.FusionPlan(*ops), x, norm, y.detach()
    ops = (fusion.ActivationBackward("leaky_relu", alpha=0.2), fusion.BatchNormBackward())
    yield (
        "backward",
        fusion.FusionPlan(*ops),
        residual,
        norm | {"x": x},
        torch.autograd.grad(y, leaf, residual)[0],
    )


@torch.no_grad()
def write_pickles(folder):
    kept = {name: rest for name, *rest in modules()}
    for module, inputs, expected in kept.values():
        torch.testing.assert_close(module(*inputs), expected)  # so that it is stored after use
    torch.save(kept, folder / "modules.pt")
    kept = {name: rest for name, *rest in plans()}
    for plan, x, arguments, expected in kept.values():
        y = plan.compile(x)(x, **arguments)
        torch.testing.assert_close(getattr(y, "output", y), expected)
    torch.save(kept, folder / "plans.pt")


def write_programs(folder):
    stock, x = lively(Network()).eval(), torch.randn(2, 4, 6, 6)
    trained = copy.deepcopy(stock).train()
    results = {}
    for name, rewrite, source in (
        ("converted", mc.convert, stock),
        ("fused", mc.fuse, stock),
        ("training", mc.fuse, trained),
    ):
        sizes = ({0: torch.export.Dim("batch", max=64)},)
        whole = torch.export.export(rewrite(copy.deepcopy(source)), (x,), dynamic_shapes=sizes)
        for stem, program in ((name, whole), (f"{name}_decomposed", whole.run_decompositions())):
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # which holds paths
            torch.export.save(program, folder / f"{stem}.pt2")
        other = torch.randn(3, 4, 6, 6, requires_grad=True)
        y = copy.deepcopy(source)(other)
        results[name] = (other.detach(), y.detach(), torch.autograd.grad(y.square().sum(), other)[0])
        if source is stock:
            torch.jit.save(torch.jit.trace(rewrite(copy.deepcopy(stock)), x), file := io.BytesIO())
            with zipfile.ZipFile(file) as full, zipfile.ZipFile(folder / f"{name}.jit", "w") as bare:
                for entry in full.namelist():
                    if not entry.endswith(".debug_pkl"):  # likewise
                        bare.writestr(entry, full.read(entry))
    torch.save(results, folder / "results.pt")


def write_tuning(folder):
    """With the instruction set and thread count that any x86-64 machine can have."""
    kernels = mc.extension.kernel_folder()
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, "kernels").symlink_to(kernels)
        os.environ.update(MICONV_CACHE_DIR=cache, MICONV_CPU_ISA="portable")
        torch.set_num_threads(1)
        model, x = mc.fuse(Network()), torch.randn(2, 4, 6, 6)
        for training in (False, True):
            mc.tune(model.train(training), x, budget=20)
        problem = mc.Problem.from_tensors(x, model.head.weight)
        with mc.options(solvers=["igemm", "naive"], workspace_limit=2**20):
            torch.save((problem, mc.find(problem)), folder / "search.pt")
        shutil.copytree(Path(cache, "tuning"), folder / "tuning")
        cli.main(["db", "export", str(folder / "tuning.json")])


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (write_pickles, write_programs, write_tuning):
        write(Path(sys.argv[1]))
