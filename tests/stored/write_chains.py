"""Adds programs that hold `miconv::chain`: `python tests/stored/write_chains.py FOLDER`.

The operator is later than the other files of folder 1, and belongs to the same format version.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from write import lively

import torch_miconv as mc
from torch_miconv.chain import operators
from torch_miconv.chain.ops import module_reader


class OneChain(nn.Sequential):
    """Its layers and two residuals, as a single call of the operator."""

    def forward(self, x):
        links = [module_reader(layer)(layer, x)[1] for layer in self]
        add = ("Add", {"residual": x, "residual_scale": 0.5})
        return operators.run_chain(x, (*links[:2], add, *links[2:], add))[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, x = Path(sys.argv[1]), torch.randn(2, 4, 6, 6)
    first = (nn.Conv2d(4, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.PReLU(4))
    stock = lively(nn.Sequential(*first, nn.ConvTranspose2d(4, 4, 1), nn.BatchNorm2d(4).eval(), nn.ELU(0.5)))
    other, twin = torch.randn(3, 4, 6, 6, requires_grad=True), copy.deepcopy(stock)
    results = {}
    for name, model, y in (
        ("chain", mc.fuse(copy.deepcopy(stock)), twin(other)),
        ("stages", OneChain(*copy.deepcopy(stock)), twin[2:](twin[:2](other) + other / 2) + other / 2),
    ):
        whole = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
        for stem, program in ((name, whole), (f"{name}_decomposed", whole.run_decompositions())):
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # which holds paths
            torch.export.save(program, folder / f"{stem}.pt2")
        results[name] = (other.detach(), y.detach(), torch.autograd.grad(y.square().sum(), other)[0])
    torch.save(results, folder / "chain_results.pt")
