"""The types of the elements that collectives move and combine."""

import sys
from typing import Any

_FOREIGN_ORDER = (">", "!") if sys.byteorder == "little" else ("<",)
_KINDS = {
    "int": [*"bhilqn"],
    "uint": [*"BHILQNc"],
    "float": [*"efd"],
    "complex": ["Zf", "Zd"],
}
# The attributes by which a class of arrays shows that it keeps more than its bytes.
_EXTRAS = {
    "mask": "a mask: pass array.filled(value), or its data and its mask in two calls",
    "get_mask": "a mask: pass tensor.to_tensor(value), or its data and its mask in two calls",
    "to_value": "a unit: pass array.to_value(unit)",
}


def element_of(buffer: Any) -> tuple[str, int]:
    """The name of the type of a buffer's elements, as NumPy spells it, and their size.

    Two types have one name only if the same bytes mean the same in both.
    """
    _refuse_extras(type(buffer))
    if (dtype := getattr(buffer, "dtype", None)) is not None:
        return name_of(dtype), getattr(dtype, "itemsize", 1)
    if (interface := getattr(buffer, "__cuda_array_interface__", None)) is not None:
        import numpy

        fields = interface["typestr"][1] == "V" and interface.get("descr")
        return element_of(numpy.empty(0, fields or interface["typestr"]))
    try:
        with memoryview(buffer) as view:
            code, size = view.format, view.itemsize
    except TypeError:
        return f"the unknown type of {type(buffer).__name__}", 1
    letters = code if code.startswith(_FOREIGN_ORDER) else code.lstrip("@=<>!")
    for kind, codes in _KINDS.items():
        if letters in codes:
            return f"{kind}{8 * size}", size
    return "bool" if letters == "?" else f"the format {code!r}", size


def _refuse_extras(kind: type) -> None:
    for attribute, extra in _EXTRAS.items():
        if hasattr(kind, attribute) and hasattr(kind, "__dlpack__"):
            raise TypeError(
                f"a collective moves only bytes, and a {kind.__name__} also has {extra}"
            )


def name_of(dtype: Any) -> str:
    """NumPy prints equal structured types in several ways, so their fields are listed here."""
    if subarray := getattr(dtype, "subdtype", None):
        return f"{name_of(subarray[0])}{list(subarray[1])}"
    if not (names := getattr(dtype, "names", None)):
        return str(dtype).removeprefix("torch.")
    places = [(name, *dtype.fields[name][:2]) for name in names]
    fields = ", ".join(f"{name!r}: {name_of(field)} at {at}" for name, field, at in places)
    return f"{{{fields}}} of {dtype.itemsize} bytes"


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
