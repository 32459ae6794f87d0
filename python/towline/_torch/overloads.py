"""Accepting every form in which torch lets a program call a method of ProcessGroup.

torch's functions pass the tensors and then an options object. A program may instead give a root, an
operator and a timeout, and may name any argument.
"""

import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.autograd import profiler

from towline._torch import dispatcher, profiling
from towline._torch.options import KINDS, Options
from towline._torch.tensors import NoData, has_no_data
from towline._torch.work import Work

Method = Callable[..., Work]


def collective(count: int) -> Callable[[Method], Method]:
    """Decorates a method that takes `count` arguments and then the options."""

    def decorate(method: Method) -> Method:
        recorded = profiling.recorded(method)

        @functools.wraps(method)
        def call(group: Any, *args: Any, **named: Any) -> Work:
            if named or len(args) != count + 1 or type(args[count]) not in KINDS:
                args = _arranged(method.__name__, count, args, named)
            if dispatcher.count_modes() and dispatcher.is_watched():
                work: Work = dispatcher.call_operator(group, method.__name__, args, args[count])
                return work
            group._sequence_number += 1
            try:
                return (recorded if profiler._is_profiler_enabled else method)(group, *args)
            except NoData:
                return _dry_run(group, args)

        return call

    return decorate


def _dry_run(group: Any, args: tuple[Any, ...]) -> Work:
    """As with Gloo, a collective of meta or fake tensors does nothing."""
    if not all(map(has_no_data, _tensors_in(args))):
        raise TypeError(
            "some of the tensors are meta or fake ones, and others are real: pass only one kind"
        ) from None
    work: Work = group._queue.completed(list(_tensors_in(args[0])))
    return work


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _arranged(
    method: str, count: int, args: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns the `count` arguments in their order, and then the options."""
    options: Any = Options()
    for value in args[count:]:
        if type(value) in KINDS:
            options = value
        elif isinstance(value, timedelta):
            options.timeout = value
        elif isinstance(value, int):
            options.rootRank = value
        elif value is not None:
            options.reduceOp = value
    for name, field in ("root", "rootRank"), ("op", "reduceOp"), ("timeout", "timeout"):
        if name in named:
            setattr(options, field, named.pop(name))
    options = named.pop("opts", None) or options
    # The overloads spell the other names differently, but outputs always come before inputs, and
    # tensors before their split sizes.
    names = sorted(named, key=lambda name: ("split" in name, name.startswith("input")))
    known = all(name.startswith(("tensor", "input", "output")) for name in names)
    if not known or len(args[:count]) + len(names) != count:
        raise TypeError(
            f"no form of {method}() takes {len(args)} positional arguments and the keywords "
            f"{names}: see help(torch.distributed.ProcessGroup.{method})"
        )
    return *args[:count], *(named[name] for name in names), options
