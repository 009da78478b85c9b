"""Tables, times and sizes as people read them."""

from collections.abc import Iterable, Mapping, Sequence


def table(rows: Iterable[Sequence[object]]) -> str:
    """Rows may be short. The last cell of each is free to overrun its column."""
    cells = [[str(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells), default=0))
    widths = [max((len(row[i]) for row in cells if i < len(row) - 1), default=0) for i in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def size(count_bytes: int) -> str:
    power = min(max(count_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{count_bytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count_bytes} B"


def settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
