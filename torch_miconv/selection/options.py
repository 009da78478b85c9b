"""The user's say in selection."""

import contextvars
from typing import NamedTuple


class Options(NamedTuple):
    """None leaves a field to its environment variable, and then to its default."""

    solvers: tuple[str, ...] | None = None
    find: str | None = None
    workspace_limit: int | None = None


_current = contextvars.ContextVar("miconv_options", default=Options())  # noqa: B039
current_options = _current.get
