"""The passes that keep samples apart: group norms, factors and terms [N, C], and means over the pixels.

csrc/common/sample_statistics.h has the formula. Moments are [N, 2, C]: means and biased variances. Forward
folds them and the vectors into a table [N, TABLE_ROWS, C], which is all that the passes read.
"""

from typing import NamedTuple, cast

import torch

from torch_miconv.native.program import NativeLaunch, View
from torch_miconv.passes.frame import Frame, Purpose, cached_pass
from torch_miconv.passes.pass_program import Arguments, PassProgram
from torch_miconv.problem.epilogue import Epilogue
from torch_miconv.problem.layout import Sizes, dense_strides

VECTORS = ("lift", "scale", "shift", "factor", "term")
LEARNT = (*VECTORS, "alpha", "beta")
TABLE_ROWS = 5
_READ_ROWS = ("mean", "invstd", "scale", "shift")  # the table's first


class Vector(NamedTuple):
    """A contiguous input, of any shape that holds [C] or [N, C]."""

    name: str
    dtype: torch.dtype
    per_sample: bool


class _SampleProgram(PassProgram):
    def __init__(self, frame: Frame, rich: bool = False) -> None:
        super().__init__(frame, rich, apart=True)

    def table_of(self, rows: int) -> tuple[torch.dtype, Sizes]:
        return self.wide, (self.samples, rows, self.channels)

    def sizes_of(self, vector: Vector) -> tuple[torch.dtype, Sizes]:
        return vector.dtype, (self.samples, self.channels) if vector.per_sample else (self.channels,)

    def row(self, table: View, index: int) -> View:
        return table._replace(offset_bytes=table.offset_bytes + index * self.channels * self.wide.itemsize)

    def rows(self, table: View) -> Arguments:
        return {name: self.row(table, index) for index, name in enumerate(_READ_ROWS)}

    def vectors(self, vectors: tuple[Vector, ...]) -> Arguments:
        """Declare them as inputs, under the names by which the finishers know them."""
        return {f"vector{VECTORS.index(each.name)}": self.input(*self.sizes_of(each)) for each in vectors}

    def partial_moments(self, x: View) -> Arguments:
        return self.walk(self.statistics_unit, "moments", {"x": x}, fields=3)

    def whole(self, partials: Arguments) -> View | None:
        """A walk's partials, if it left only one for each sample and channel."""
        view = cast(View, partials["partials"])
        return view if (view.sizes[0], view.sizes[-1]) == (self.samples, self.channels) else None


@cached_pass
def moments_launch(frame: Frame, partial_rows: int = 0) -> NativeLaunch:
    """From (x,), or from the (partial moments,) that a convolution took of it, to [moments]."""
    program = _SampleProgram(frame)
    moments = program.output(*program.table_of(2))
    if partial_rows:
        partials: Arguments = {"partials": program.input(program.wide, (partial_rows, 3, program.channels))}
    else:
        partials = program.partial_moments(program.image("x"))
    program.reduce("sample_moments", {"adjacent": 1, **partials, "moments": moments})
    return program.load("norm.moments")._replace(subject=Purpose("moments", frame))


@cached_pass
def mean_launch(frame: Frame, channels_last: bool) -> NativeLaunch:
    """From (x,) to [its mean over the pixels], which keeps every axis and has the strides of that format."""
    program, sizes = _SampleProgram(frame), (*frame.shape[:2], *[1] * (len(frame.shape) - 2))
    x, mean = (
        program.image("x"),
        program.output(frame.dtype, sizes, dense_strides(sizes, channels_last)),
    )
    partials = program.walk(program.statistics_unit, "channel_sum", {"x": x}, fields=1)
    program.reduce("sample_sums", {**partials, "sums": mean, "divisor": program.count // program.samples})
    return program.load("mean")._replace(subject=Purpose("mean", frame))


@cached_pass
def forward_launch(
    frame: Frame, groups: int, vectors: tuple[Vector, ...], epilogue: Epilogue, measured: bool
) -> NativeLaunch:
    """From (x, *vectors, *epilogue inputs, [moments]) to [[y], [second result], table].

    With no groups there is no norm.
    """
    program = _SampleProgram(frame, epilogue.has_parameters)
    x = program.image("x")
    given = program.vectors(vectors) | {"divisor": 1}
    arguments = program.epilogue(epilogue, *program.full)
    table = program.output(*program.table_of(TABLE_ROWS))
    if measured:
        given["moments"] = program.input(*program.table_of(2))
    elif groups:
        if whole := program.whole(partials := program.partial_moments(x)):
            given |= {"moments": program.row(whole, 1), "divisor": program.count // program.samples}
        else:
            given["moments"] = program.scratch(*program.table_of(2))
            program.reduce("sample_moments", {**partials, "moments": given["moments"]})
    program.reduce("group_statistics", {**given, "groups": groups or program.channels, "table": table})
    arguments |= program.rows(table)
    program.normalize(x, arguments, epilogue)
    return program.load("norm.group" if groups else "scale")


@cached_pass
def scale_launch(frame: Frame, vectors: tuple[Vector, ...], epilogue: Epilogue) -> NativeLaunch:
    """As `forward_launch` with no groups, where no backward will need the table."""
    program = _SampleProgram(frame, epilogue.has_parameters)
    x = program.image("x")
    given = {vector.name: program.input(*program.sizes_of(vector)) for vector in vectors}
    arguments = program.epilogue(epilogue, *program.full)
    program.normalize(x, arguments | {"scale": given.get("factor"), "shift": given.get("term")}, epilogue)
    gates = vectors == (Vector("factor", frame.dtype, True),) and epilogue == Epilogue()
    launch = program.load("scale")
    return launch._replace(subject=Purpose("gate", frame)) if gates else launch


@cached_pass
def backward_launch(
    frame: Frame,
    groups: int,
    vectors: tuple[Vector, ...],
    epilogue: Epilogue,
    wanted: tuple[str, ...],
    joins: bool = False,
) -> NativeLaunch:
    """From (dy, x, table, *vectors, *epilogue inputs, [a gradient that `joins` x's]) to those wanted.

    Those are of "x", of the vectors, of "alpha" and "beta", and "t", which is at the activation's input.
    """
    rich = epilogue.has_parameters
    program, fields = _SampleProgram(frame, rich), 2 + 2 * rich
    dy, x = program.image("dy"), program.image("x")
    table = program.input(*program.table_of(TABLE_ROWS))
    given = program.vectors(vectors)
    norm = program.epilogue(epilogue, *program.full, outputs=False) | program.rows(table)
    layouts = {vector.name: program.sizes_of(vector) for vector in vectors}
    layouts |= {name: (getattr(epilogue, name), (program.channels,)) for name in ("alpha", "beta")}
    made = {name: program.output(*layouts.get(name, program.full)) for name in wanted}
    second_pass, t = groups and "x" in made, made.get("t")
    if second_pass and epilogue.add and t is None:  # it reads no residual
        t = program.scratch(frame.dtype, tuple(frame.shape), frame.channels_last)

    first = {**norm, "dy": dy, "x": x, "t": t, "dx": None if groups else made.get("x")}
    partials = program.walk(program.norm_unit, "activation_gradient", first, fields, backwards=True)
    if not (sums := program.whole(partials)):
        sums = program.scratch(*program.table_of(fields))
        program.reduce("sample_sums", {**partials, "sums": sums, "divisor": 1})
    corrections = program.scratch(*program.table_of(2)) if second_pass else None
    # A gradient [N, C] is written at once. One [C] is the sum of the samples' shares.
    learnt = {name: made[name] for name in LEARNT if name in made}
    added = [name for name in learnt if learnt[name].numel < program.samples * program.channels]
    shares = program.scratch(*program.table_of(len(added)))
    learnt |= {name: program.row(shares, index) for index, name in enumerate(added)}
    given |= {f"share{LEARNT.index(name)}": view for name, view in learnt.items()}
    given |= {"groups": groups or program.channels, "pixels": program.count // program.samples}
    program.reduce(
        "group_gradients", {**given, "table": table, "sample_sums": sums, "corrections": corrections}
    )
    if added:
        gradients = {f"gradient{index}": made[name] for index, name in enumerate(added)}
        program.reduce("add_shares", {"shares": shares, **gradients})
    if second_pass:
        source: Arguments = {"dy": t, "activation": 0} if t else {"dy": dy}
        second = {**norm, **source, "x": x, "dx": made["x"], "corrections": corrections}
        program.input_gradient(second, joins)
    return program.load("norm.group.backward" if groups else "scale.backward")
