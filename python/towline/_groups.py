"""What the extension's Group leaves to Python: its options, and the types of elements."""

import math
import sys
from numbers import Real
from typing import Any

from towline._core import Group, Node

__all__ = ["Group"]

DEFAULT_TIMEOUT = 300.0

_FOREIGN_ORDER = (">", "!") if sys.byteorder == "little" else ("<",)
_KINDS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float"}


def group_options(
    store: object,
    rank: object,
    size: object,
    *,
    node: object = None,
    name: object = "default",
    timeout: object = DEFAULT_TIMEOUT,
) -> tuple[object, ...]:
    """The arguments of `tow_group_create`, with whether the node is the group's own."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if "\0" in name:
        raise ValueError("name must not hold a null character")
    if timeout is not None and not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, or None, not {timeout!r}")
    seconds = math.inf if timeout is None else float(timeout)
    if not seconds > 0:
        raise ValueError(f"timeout must be more than 0 seconds, or None, not {timeout!r}")
    if node is not None and not isinstance(node, Node):
        raise TypeError(f"node must be a towline.Node, not {type(node).__name__}")
    return store, rank, size, node or Node(), node is None, name, seconds


group_options.__qualname__ = "Group"  # What Python's own errors call it.


def element_of(buffer: Any) -> tuple[str, int]:
    """The name of the type of a buffer's elements, as NumPy spells it, and their size."""
    if (dtype := getattr(buffer, "dtype", None)) is not None:
        return str(dtype).removeprefix("torch."), getattr(dtype, "itemsize", 1)
    if (interface := getattr(buffer, "__cuda_array_interface__", None)) is not None:
        import numpy

        return element_of(numpy.empty(0, interface["typestr"]))
    try:
        with memoryview(buffer) as view:
            code, size = view.format, view.itemsize
    except TypeError:
        return "an unknown type", 1
    letter = code if code.startswith(_FOREIGN_ORDER) else code.lstrip("@=<>!")
    for letters, kind in _KINDS.items():
        if len(letter) == 1 and letter in letters:
            return f"{kind}{8 * size}", size
    return "bool" if letter == "?" else f"the format {code!r}", size


def untyped(function: str, buffer: object) -> Exception:
    return TypeError(
        f"{function}() cannot combine elements of {element_of(buffer)[0]}: convert them to bool, "
        "an integer type, float16, bfloat16, float32 or float64, in this machine's byte order"
    )


def mixed(function: str, data: object, out: object) -> Exception:
    return TypeError(
        f"{function}() needs one type, but `data` holds {element_of(data)[0]} and `out` "
        f"{element_of(out)[0]}: convert one of them"
    )
