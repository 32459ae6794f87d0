"""The operators torch.ops.c10d.*, through which torch calls the backends that are written in C++.

Their own kernels cannot reach a group that is written in Python, so ours come first and pass other
groups on. That would slow the calls of those groups, so the kernels are added only once a towline
group is boxed, which a call of such an operator needs.

Dispatch modes, such as that of make_fx(), see a collective only as such an operator. So while one
is active, the group's methods call the operator, whose kernel then calls the method again.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from towline._torch import dynamo
from towline._torch.options import Options

# For each method of the group.
_OPERATORS = {
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "all_to_all_single": "alltoall_base_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "alltoall": "alltoall_",
    "barrier": "barrier",
    "broadcast": "broadcast_",
    "gather": "gather_",
    "monitored_barrier": "monitored_barrier_",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "scatter": "scatter_",
    "send": "send",
}
_TRANSFERS = ("send", "recv", "recv_anysource")  # These take no options.


@dataclass
class _Call:
    """A method's call of its operator, which the kernel answers with the work."""

    work: Any = None


_call: ContextVar[_Call | None] = ContextVar("call", default=None)

count_modes = torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    """Whether a mode must see this call. Fake tensors alone need not: they make a dry run."""
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return count_modes() > fake and _call.get() is None


def call_operator(group: Any, method: str, args: Sequence[Any], opts: Any = None) -> Any:
    operator, rest = _operator(method), iter(args)
    timeout = getattr(opts, "timeout", None)
    settings = {
        "process_group": group.boxed(),
        "reduce_op": _boxed_operator(getattr(opts, "reduceOp", None)),
        "root_rank": getattr(opts, "rootRank", 0),
        "root_tensor": getattr(opts, "rootTensor", 0),
        "async_op": getattr(opts, "asyncOp", True),
        "timeout": -1 if timeout is None else timeout // timedelta(milliseconds=1),
        "sparse_indices": None,
        "device_ids": [],
    }
    if method == "barrier":  # Its tensor only names the device.
        settings["tensor"] = torch.empty(1, dtype=torch.uint8, device="cpu")
    values = [
        settings[slot.name] if slot.name in settings else _listed(next(rest), str(slot.type))
        for slot in operator._schema.arguments
    ]
    token = _call.set(call := _Call())
    try:
        result = operator(*values)
    finally:
        _call.reset(token)
    return call.work or dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


@functools.cache
def register(ours: type[Any]) -> object:
    """The kernels last as long as the result, which the cache holds."""
    library: Any = torch.library.Library("c10d", "IMPL")
    for method in _OPERATORS:
        library.impl(_operator(method), _Kernel(ours, method), "BackendSelect", with_keyset=True)
    return library


class _Kernel:
    def __init__(self, ours: type[Any], method: str) -> None:
        self._ours, self._method, self._operator = ours, method, _operator(method)
        schema = self._operator._schema
        self._defaults = {slot.name: slot.default_value for slot in schema.arguments}
        self._results = len(schema.returns)

    def __call__(self, keys: Any, *args: Any) -> Any:
        named = self._defaults | dict(zip(self._defaults, args, strict=False))
        group: Any = dist.ProcessGroup.unbox(named.pop("process_group"))
        if not isinstance(group, self._ours) or keys.has(DispatchKey.Meta):
            return self._operator.redispatch(keys.remove(DispatchKey.BackendSelect), *args)
        options = _take_options(named)
        if not self._results:
            return group.monitored_barrier(options.timeout, named["wait_all_ranks"])
        values = [] if self._method == "barrier" else list(named.values())
        token = _call.set(call := _call.get() or _Call())
        try:
            method = getattr(group, self._method)
            call.work = method(*values) if self._method in _TRANSFERS else method(*values, options)
        finally:
            _call.reset(token)
        if not options.asyncOp:  # A traced graph has no call of wait().
            call.work.wait()
        boxed = call.work.boxed()
        return boxed if self._results == 1 else (args[0], boxed)


def _operator(method: str) -> Any:
    return getattr(torch.ops.c10d, _OPERATORS[method]).default


def _take_options(named: dict[str, Any]) -> Options:
    """Leaves only the arguments that the method takes by position."""
    how = named.pop("reduce_op", None)
    named.pop("sparse_indices", None)
    return Options(
        rootRank=named.pop("root_rank", 0),
        rootTensor=named.pop("root_tensor", 0),
        reduceOp=None if how is None else dist.ReduceOp.RedOpType(how.op()),
        timeout=timedelta(milliseconds=named.pop("timeout", -1)),
        asyncOp=named.pop("async_op", True),
    )


def _listed(value: Any, kind: str) -> Any:
    """Adds the lists around a tensor that a method's caller may leave out."""
    depth, inner = kind.count("List["), value
    while isinstance(inner, list | tuple) and inner:
        depth, inner = depth - 1, inner[0]
    for _ in range(depth if isinstance(inner, Tensor) else 0):
        value = [value]
    return value


class _Capture(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reduce_op = args[2]
        return [], dist.Work().boxed()


def _boxed_operator(how: Any) -> Any:
    """Only C++ can box a ReduceOp, so it is taken from the call that a bare group makes."""
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.SUM if how is None else how
    with _Capture() as capture:
        dist.ProcessGroup(0, 1).allreduce([], options)
    return capture.reduce_op


dynamo.exclude(_Kernel)
