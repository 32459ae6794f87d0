"""Boxes: the parts of a tensor that slices without a step select."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

Box: TypeAlias = tuple[tuple[int, int], ...]
"""The start and the stop in each dimension."""


def lengths(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def intersection(a: Box, b: Box) -> Box | None:
    common = tuple([(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def difference(box: Box, inner: Box) -> Iterator[Box]:
    """The rest of `box` around `inner`, which lies in it."""
    for dim, ((start, stop), (inner_start, inner_stop)) in enumerate(zip(box, inner, strict=True)):
        for side in (start, inner_start), (inner_stop, stop):
            if side[0] < side[1]:
                yield (*inner[:dim], side, *box[dim + 1 :])


def split(box: Box, most: int) -> Iterator[Box]:
    """Cuts a box, in C order, into boxes of at most `most` elements, or of one."""
    size = volume(box)
    if size <= max(most, 1):
        yield box
        return
    dim = next(dim for dim, length in enumerate(lengths(box)) if length > 1)
    start, stop = box[dim]
    step = max(most // (size // (stop - start)), 1)
    for at in range(start, stop, step):
        yield from split((*box[:dim], (at, min(at + step, stop)), *box[dim + 1 :]), most)


def run_length(box: Box, outer: Box) -> int:
    """How many elements of `box` follow each other in a contiguous array of `outer`."""
    run = 1
    for inner_range, outer_range in zip(reversed(box), reversed(outer), strict=True):
        run *= inner_range[1] - inner_range[0]
        if inner_range != outer_range:
            break
    return run


def view(array: Any, outer: Box, box: Box) -> Any:
    """The part `box` of an array that holds `outer`."""
    if box == outer:
        return array
    pairs = zip(box, outer, strict=True)
    return array[tuple([slice(start - base, stop - base) for (start, stop), (base, _) in pairs])]


def text(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
