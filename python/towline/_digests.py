"""Digests that tell whether two classes are alike, and whether a class's members changed."""

import dis
import enum
import functools
import hashlib
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]

CHILDS_MAIN = "__mp_main__"  # What multiprocessing calls the main module in a process it spawns.
_MAINS = "__main__", CHILDS_MAIN
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def _hash(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()[:16]


def _literal(value: Any, otherwise: object, depth: int = 8) -> object:
    """What stands for a value in any process. What no literal can hold becomes `otherwise`."""
    kind = type(value)
    if kind in _SCALARS:
        return hex(value) if kind is int else repr(value)
    if kind is CodeType:
        return _of_code(value)
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, enum.Enum):
        return kind.__qualname__, value.name
    if depth and kind in (tuple, list, dict, set, frozenset):
        items = value.items() if kind is dict else value
        texts = [repr(_literal(item, otherwise, depth - 1)) for item in items]
        return kind.__name__, sorted(texts) if kind in (set, frozenset) else texts
    return otherwise


@functools.lru_cache(4096)
def _of_code(code: CodeType) -> bytes:
    """The content of a code object, without its file name and line numbers."""
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return _hash(code.co_code, code.co_names, signature, _literal(code.co_consts, None))


# Across processes


class Fingerprint(NamedTuple):
    """Identifies the definition of a class in the main module, and those of its bases."""

    name: str
    process: tuple[bytes, int]
    source: bytes
    content: bytes  # Its fields, the code of its methods and its constants.

    def is_like(self, other: "Fingerprint | None") -> bool:
        """Either digest will do: a program may change a class as it runs, and two programs may
        comment it differently. Two classes of one process are never alike."""
        if other is None or other.name != self.name or other.process == self.process:
            return False
        return other.source == self.source or other.content == self.content


_INTERPRETER = os.urandom(8)
_fingerprints: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def _find(module: object, name: str) -> Any:
    found = module
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def in_main(name: str) -> Any:
    return _find(sys.modules.get("__main__"), name)


def fingerprint(cls: type) -> Fingerprint | None:
    """Gives None if the main module does not have the class under its name."""
    name, process = cls.__qualname__, (_INTERPRETER, os.getpid())
    if cls not in _fingerprints and cls.__module__ in _MAINS and in_main(name) is cls:
        sources, contents = zip(*map(_facts_of_class, cls.__mro__), strict=True)
        _fingerprints[cls] = Fingerprint(name, process, _hash(*sources), _hash(*contents))
    known = _fingerprints.get(cls)
    return known and known._replace(process=process)  # After a fork, the process differs.


@functools.lru_cache(8)
def _script(main: ModuleType) -> bytes:
    """Identifies the main script by its text. Two notebooks never have the same value."""
    if sys.argv[:1] == ["-c"] and not hasattr(main, "__file__"):
        return _hash(sys.orig_argv[-len(sys.argv) :][:1])
    return _source(main) or os.urandom(16)


def _source(definition: Any) -> bytes | None:
    try:
        return _hash(inspect.getsource(definition))
    except (OSError, TypeError, SyntaxError):
        return None


def _facts_of_class(cls: type) -> tuple[object, object]:
    """Describes a class's source and content, without those of its bases."""
    if cls.__module__ not in _MAINS:
        return ((cls.__module__, cls.__qualname__),) * 2
    source = _source(cls) or _script(sys.modules["__main__"])
    content: list[object] = [cls.__qualname__, _annotated_names(cls)]
    members: Any = cls.__members__ if isinstance(cls, enum.EnumType) else {}
    content += [(name, _literal(member.value, source)) for name, member in members.items()]
    for name, value in sorted(vars(cls).items()):
        for function in _functions_in(value):
            defaults = _literal((function.__defaults__, function.__kwdefaults__), source)
            content.append((name, _of_code(function.__code__), defaults))
        if inspect.ismemberdescriptor(value):
            content.append(name)
        elif not (_is_special(name) or hasattr(type(value), "__get__")):
            content.append((name, _literal(value, source)))
    return source, content


def _annotated_names(cls: type) -> list[str]:
    if sys.version_info >= (3, 14):
        import annotationlib

        # An annotation may name what only a type checker imports, so it must not have to resolve.
        return [*annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)]
    return [*inspect.get_annotations(cls)]


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if type(value) is FunctionType:
        yield value
    if isinstance(value, property):
        inner = [value.fget, value.fset, value.fdel]
    elif isinstance(value, functools.cached_property):
        inner = [value.func]
    else:  # Decorators, staticmethod and classmethod among them.
        wraps = hasattr(type(value), "__get__")
        inner = [getattr(value, "__wrapped__", None)] if wraps else []
    for each in inner:
        yield from _functions_in(each)


def _is_special(name: str) -> bool:
    """Whether Python keeps such an attribute, as for enums, dataclasses and abstract classes."""
    return name == "_abc_impl" or name[0] == name[-1] == "_"


# Within one process


class Member(NamedTuple):
    """An attribute of a class, or a global of `module` that the functions in `readers` use."""

    module: str | None
    name: str
    value: Any
    digest: bytes | None
    readers: list[FunctionType]


_serials: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count().__next__


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes a value without the members of its classes or the globals of its functions."""

    def __init__(self, functions: list[FunctionType]) -> None:
        self.hash, self.functions = hashlib.sha256(), functions
        update = self.hash.update
        super().__init__(SimpleNamespace(write=update), 5, lambda buffer: update(buffer.raw()))

    def reducer_override(self, obj: Any) -> Any:
        is_class = issubclass(type(obj), type)
        if not (is_class or type(obj) is FunctionType) or _is_importable(obj):
            return NotImplemented
        if is_class:
            return str, (_serials.setdefault(obj, _next_serial()),)
        self.functions.append(obj)
        state = obj.__defaults__, obj.__kwdefaults__, obj.__closure__, vars(obj)
        return str, (_of_code(obj.__code__),), state


def _is_importable(definition: Any) -> bool:
    module = definition.__module__
    found = _find(sys.modules.get(module), definition.__qualname__)
    return found is definition and module not in _MAINS


def of(value: Any, functions: list[FunctionType] | None = None) -> bytes | None:
    """None if it cannot be pickled. The functions in it that travel by value join `functions`."""
    hasher = _Hasher([] if functions is None else functions)
    try:
        hasher.dump(value)
    except Exception:
        return None
    return hasher.hash.digest()[:16]


@functools.lru_cache(4096)
def _globals_of(code: CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    inner = (_globals_of(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(names.union(*inner))


def members(attributes: dict[str, Any]) -> list[Member]:
    """The attributes of a class, and every global that its functions reach."""
    functions: list[FunctionType] = []
    found = [
        Member(None, name, value, of(value, functions), [])
        for name, value in attributes.items()
        if not _is_special(name) or type(value) is FunctionType
    ]
    read: dict[tuple[str, str], Member] = {}
    for function in functions:  # The list grows during the loop.
        namespace = function.__globals__
        module = namespace.get("__name__")
        for name in _globals_of(function.__code__) if module else ():
            if name in namespace:
                if (key := (str(module), name)) not in read:
                    value = namespace[name]
                    read[key] = Member(*key, value, of(value, functions), [])
                read[key].readers.append(function)
    return [*found, *read.values()]
