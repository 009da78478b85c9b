"""What `compare` found, as fields and as text."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from torch_miconv.comparison.layers import LayerTime
from torch_miconv.support import text

TITLES = {
    "stock": "stock eager",
    "ours": "torch_miconv",
    "compiled": "torch.compile",
    "backend": 'backend="miconv"',
}
_TIE = 1.03  # times within this factor count as equal
_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Side:
    """One way to run the model. Its differences are from stock's results, relative to their size."""

    seconds: float
    peak_bytes: int
    first_call_seconds: float
    difference: float
    gradient_difference: float | None
    agrees: bool | None
    doubt: str = ""  # why `agrees` is None


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    description: str
    layers: tuple[LayerTime, ...]
    solvers: dict[str, int]  # the number of distinct problems that each took
    stock: Side
    ours: Side
    compiled: Side | None = None
    backend: Side | None = None

    @property
    def speedup(self) -> float:
        return self.stock.seconds / self.ours.seconds

    @property
    def agrees(self) -> bool | None:
        return self.ours.agrees

    def __repr__(self) -> str:
        return f"{self.description}\n\n{self.findings()}"

    def findings(self, more_rows: Iterable[Sequence[str]] = ()) -> str:
        lines = [*self._speed(), *self._agreement(), *self._costs()]
        return "\n".join([text.table([*self._rows(), *more_rows]), "", *lines])

    def _rows(self) -> Iterator[list[str]]:
        sides = {title: side for name, title in TITLES.items() if (side := getattr(self, name))}
        stock, *others = sides.values()
        yield ["", *sides]
        times = (f"{text.duration(side.seconds)} ({stock.seconds / side.seconds:.2f}x)" for side in others)
        yield ["time", text.duration(stock.seconds), *times]
        yield ["peak memory", *(text.size(side.peak_bytes) for side in sides.values())]
        yield ["first call", *(text.duration(side.first_call_seconds) for side in sides.values())]
        yield ["output difference", "", *(f"{side.difference:.1e}" for side in others)]
        if stock.gradient_difference is not None:
            yield ["gradient difference", "", *(f"{side.gradient_difference:.1e}" for side in others)]

    def _speed(self) -> Iterator[str]:
        if not self.solvers:
            yield "No convolution ran on torch_miconv's kernels. torch_miconv.report(model) says why."
        yield f"torch_miconv is {_relation(self.ours, self.stock)} stock eager."
        if self.compiled and self.backend:
            yield f"It is {_relation(self.ours, self.compiled)} torch.compile."
            yield f"Its backend is {_relation(self.backend, self.compiled)} torch.compile."

    def _agreement(self) -> Iterator[str]:
        for name, side in (("The", self.ours), ("The backend's", self.backend)):
            if side and side.agrees is None:
                yield f"{name} outputs cannot be compared: {side.doubt}."
            elif side and side.agrees:
                yield f"{name} outputs agree."
            elif side:
                results = "outputs" if side.gradient_difference is None else "outputs or gradients"
                yield f"{name} {results} DISAGREE, by more than rounding explains."

    def _costs(self) -> Iterator[str]:
        kinds: dict[str, float] = collections.defaultdict(float)
        for layer in self.layers:
            kinds[layer.kind] += layer.stock
        whole = max(self.stock.seconds, sum(kinds.values()))
        dearest = sorted(kinds, key=kinds.__getitem__, reverse=True)[:_SHOWN]
        if shares := [f"{kind} {kinds[kind] / whole:.0%}" for kind in dearest if kinds[kind] > whole / 100]:
            yield f"Stock's time by kind of layer: {', '.join(shares)}."
        if self.speedup * _TIE >= 1 or not self.layers:
            return
        rows = [
            [name or "(the model)", kind, text.duration(stock), text.duration(ours) if ours else "the same"]
            for name, kind, stock, ours in self.layers[:_SHOWN]
        ]
        yield f"\n{text.table([['dearest layers, unfused', '', 'stock eager', 'torch_miconv'], *rows])}\n"
        losses = {layer.name: (layer.ours or 0) - layer.stock for layer in self.layers if layer.name}
        worst = sorted(losses, key=losses.__getitem__, reverse=True)[:_SHOWN]
        if names := [name for name in worst if losses[name] > self.stock.seconds * (_TIE - 1)]:
            yield f"To leave those that lose most on stock: fuse(model, exclude={names!r})"


def _relation(side: Side, other: Side) -> str:
    ratio = other.seconds / side.seconds
    if ratio > _TIE:
        return f"{ratio:.2f}x faster than"
    return f"{1 / ratio:.2f}x SLOWER than" if ratio * _TIE < 1 else "about as fast as"
