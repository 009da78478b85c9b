"""Adds programs that hold the ops of present-day models: `python tests/stored/write_blocks.py FOLDER`.

Those are later than the other files of folder 1, and belong to the same format version.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from write import lively

import torch_miconv as mc


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Conv2d(4, 4, 3, padding=padding) for padding in (0, 1, 1, 1))
        self.group, self.layer, self.linear = nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.Linear(4, 4)
        self.vector = nn.Parameter(torch.rand(4, 1, 1) + 0.5)

    def forward(self, x):
        code = x.mean((2, 3), keepdim=True)
        h = F.silu(self.group(self.a(F.pad(x, (2, 0, 1, 1))) + code) * code + self.vector)
        h = (self.b(h) + h + x) / 3
        h = self.linear(self.layer(h.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        h = self.c(F.normalize(h.float(), dim=1).type_as(h) * self.vector)
        h = h + self.vector * torch.sin(self.vector * h) ** 2
        return F.instance_norm(self.d(F.interpolate(h.float(), scale_factor=2).type_as(h))).tanh()


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, x, stock = Path(sys.argv[1]), torch.randn(2, 4, 6, 6), lively(Blocks())
    batch = ({0: torch.export.Dim("batch", max=64)},)
    whole = torch.export.export(mc.fuse(copy.deepcopy(stock)), (x,), dynamic_shapes=batch)
    for stem, program in (("blocks", whole), ("blocks_decomposed", whole.run_decompositions())):
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds paths
        torch.export.save(program, folder / f"{stem}.pt2")
    other = torch.randn(3, 4, 6, 6, requires_grad=True)
    y = stock(other)
    found = (other.detach(), y.detach(), torch.autograd.grad(y.square().sum(), other)[0])
    torch.save({"blocks": found}, folder / "block_results.pt")
