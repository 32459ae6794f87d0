"""How classes travel when the receiver cannot import them.

cloudpickle sends such a class by value, and the receiver would write it over the class that it has.
Here the value still goes along, since the sender cannot know what the receiver has, but the
receiver takes the first of these:

1. The class itself, if it came from this process.
2. The class of that name in its own main module, if that is defined alike.
3. The copy that it made of the class before. What the original has changed since then is applied
   to the copy, unless the receiver has changed that attribute or global itself.
4. Its copy of another process's class that is defined alike. A class with the attribute
   `_copied_per_origin` is exempt, so that an actor sees the globals of the process that spawned it.
5. A new copy.
"""

import contextlib
import os
import pickle
import threading
import typing
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from towline import _digests
from towline._digests import CHILDS_MAIN, Fingerprint, Member

# Sharing cloudpickle's table lets a class that came through Dask or Ray keep its identity too.
_classes_by_id = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID

# The key, in the globals of copied functions, of the digests that those had when they arrived.
_ARRIVED = "__towline_arrived__"


@dataclass
class _Copy:
    class_id: str
    fingerprint: Fingerprint | None
    complete: bool = False
    arrived: dict[str, bytes | None] = field(default_factory=dict)  # The digests of attributes.
    functions: weakref.WeakSet[FunctionType] = field(default_factory=weakref.WeakSet)


_copies: weakref.WeakKeyDictionary[type, _Copy] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`by_name` has the classes that cannot be pickled, each with the reason."""

    def __init__(self, file: Any, buffer_callback: Any, by_name: dict[type, str]) -> None:
        super().__init__(file, 5, buffer_callback)
        self.by_name = by_name
        self.classes: list[type] = []  # Those met so far that the receiver may have.

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is MethodType and type(obj.__func__) is FunctionType:
            # A decorator or a redefinition may give another function the same name.
            named = _function_of(obj.__self__, obj.__func__.__name__) is obj.__func__
            return _method if named else MethodType, (obj.__func__, obj.__self__)
        if kind is typing.TypeVar:
            with _childs_main_by_value():
                return self.dispatch_table[kind](obj)
        if kind is not FunctionType and not issubclass(kind, type):
            return NotImplemented
        if obj.__module__ == CHILDS_MAIN:
            with _childs_main_by_value():
                reduced = super().reducer_override(obj)
        else:
            reduced = super().reducer_override(obj)
        if kind is FunctionType or reduced is NotImplemented or len(reduced) == 2:
            return reduced
        return self._reduce_class(obj, reduced)

    def _reduce_class(self, cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        make, arguments, state, _, _, set_state = reduced
        copy, class_id = _copies.get(cls), arguments[-2]
        fingerprint = copy.fingerprint if copy else _digests.fingerprint(cls)
        if cls in self.by_name:
            return _named_class, (class_id, fingerprint, cls.__qualname__, self.by_name[cls])
        if copy or fingerprint:
            self.classes.append(cls)
        state = set_state, state, class_id, copy is None
        return _class, (class_id, fingerprint, make, arguments), state, None, None, _fill_class


@contextlib.contextmanager
def _childs_main_by_value() -> Iterator[None]:
    """cloudpickle takes the main module of a spawned process for one that others can import."""
    registry = cloudpickle.cloudpickle._PICKLE_BY_VALUE_MODULES
    with _lock:
        added = {CHILDS_MAIN} - registry
        registry |= added
        try:
            yield
        finally:
            registry -= added


def _function_of(owner: Any, name: str) -> Any:
    found = getattr(owner if isinstance(owner, type) else type(owner), name, None)
    return getattr(found, "__func__", found)


# What follows runs in the receiver.


def _method(function: FunctionType, owner: Any) -> MethodType:
    """`function` may be a copy, with globals of its own, of a method of the local class."""
    found = _function_of(owner, function.__name__)
    same = type(found) is FunctionType and found.__qualname__ == function.__qualname__
    return MethodType(typing.cast(FunctionType, found) if same else function, owner)


def _known_class(class_id: str, theirs: Fingerprint | None) -> type | None:
    known: type | None = _classes_by_id.get(class_id)
    if theirs is None or (known is not None and known not in _copies):
        return known
    own = _digests.in_main(theirs.name)
    if isinstance(own, type) and theirs.is_like(_digests.fingerprint(own)):
        return own
    if known is not None:
        return known
    with _lock:
        for cls, copy in list(_copies.items()):
            shared = copy.complete and not hasattr(cls, "_copied_per_origin")
            if shared and theirs.is_like(copy.fingerprint):
                return cls
    return None


def _class(
    class_id: str, fingerprint: Fingerprint | None, make: Callable[..., type], arguments: Any
) -> type:
    """Making a class is avoided, since its base or metaclass may enter it in some registry."""
    if (known := _known_class(class_id, fingerprint)) is not None:
        return known
    if fingerprint and isinstance(_digests.in_main(fingerprint.name), type):
        warnings.warn(
            f"the class {fingerprint.name} of another process differs from the one of that name "
            "here, so its instances arrive as those of a separate class. If the two are meant to "
            "be one, define it in a module that both import",
            RuntimeWarning,
            stacklevel=1,
        )
    with _lock:  # Another thread must not take the copy for a class of this process.
        cls = make(*arguments)
        _copies.setdefault(cls, _Copy(class_id, fingerprint))
    return cls


def _named_class(class_id: str, fingerprint: Fingerprint | None, name: str, why: str) -> type:
    known = _known_class(class_id, fingerprint)
    if known is None or (known in _copies and not _copies[known].complete):
        raise pickle.UnpicklingError(f"{name} cannot travel ({why}): define it in a module")
    return known


def _fill_class(cls: type, update: tuple[Any, Any, str, bool]) -> None:
    set_state, state, class_id, from_original = update
    with _lock:
        copy = _copies.get(cls)
        if copy is None:
            return
        if not copy.complete:
            set_state(cls, state)
            copy.complete = True
            members = _digests.members(state[0])
            copy.arrived = {each.name: each.digest for each in members if each.module is None}
            _note_globals(copy, members)
        elif from_original and class_id == copy.class_id:
            _update(cls, copy, _digests.members(state[0]))


def _note_globals(copy: _Copy, members: list[Member]) -> None:
    for member in members:
        for function in member.readers:
            copy.functions.add(function)
            function.__globals__.setdefault(_ARRIVED, {}).setdefault(member.name, member.digest)


def _update(cls: type, copy: _Copy, members: list[Member]) -> None:
    namespaces = {id(each.__globals__): each.__globals__ for each in list(copy.functions)}
    changed = False
    for member in members:
        if member.module is None and _replaces(member, vars(cls), copy.arrived):
            setattr(cls, member.name, member.value)
            changed = True
        for namespace in namespaces.values() if member.module else ():
            ours = namespace.get("__name__") == member.module
            if ours and _replaces(member, namespace, namespace[_ARRIVED]):
                namespace[member.name] = member.value
                changed = True
    if changed:
        _note_globals(copy, members)


def _replaces(member: Member, namespace: Any, arrived: dict[str, bytes | None]) -> bool:
    """Whether the sender has changed the member, and this process has not. If so, it is noted."""
    name, before = member.name, arrived.get(member.name, b"")
    if member.digest == before or (name in namespace and _digests.of(namespace[name]) != before):
        return False
    arrived[name] = member.digest
    return True


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
