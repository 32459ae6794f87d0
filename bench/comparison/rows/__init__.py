"""The rows. Each function's docstring is its method; the packages in sides/ describe the loops."""

import inspect
from collections.abc import Callable, Iterator

from comparison.line import Line
from comparison.rows import actors, collectives, engines, gpu, messages, regions, weights

_ALL = [
    row
    for area in (messages, regions, collectives, actors, engines, gpu, weights)
    for row in area.ROWS
]

ROWS: dict[str, Callable[[], Iterator[Line]]] = {
    row.__name__.upper(): row for row in sorted(_ALL, key=lambda row: int(row.__name__[1:]))
}


def method(row: str) -> str:
    return inspect.getdoc(ROWS[row]) or ""
