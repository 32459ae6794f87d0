"""Events in torch's profiler, such as "towline:all_reduce", as Gloo has "gloo:all_reduce".

An event covers the call, and a wait for its work is another. No event is ended by a callback, since
work may outlast the profiler.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.autograd import profiler

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For each method whose name is not that of Gloo's event.
_EVENTS = {
    "all_gather_single": "all_gather",
    "all_gather_single_coalesced": "all_gather_coalesced",
    "all_to_all_single": "all_to_all",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather_coalesced",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "alltoall": "all_to_all",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter_coalesced",
}


def recorded(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """While the profiler runs, each call is an event."""
    name = f"towline:{_EVENTS.get(method.__name__, method.__name__)}"

    @functools.wraps(method)
    def call(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        if not profiler._is_profiler_enabled:
            return method(*args, **named)
        with profiler.record_function(name):
            return method(*args, **named)

    return call
