"""The types of the elements that collectives combine."""

import sys
from typing import Any

_FOREIGN_ORDER = (">", "!") if sys.byteorder == "little" else ("<",)
_KINDS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float"}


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
