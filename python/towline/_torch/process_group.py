"""A Group in the shape of torch's ProcessGroup.

torch calls these methods by name, from Python and from C++. Most take their tensors in a list that
has one entry, which programs may leave out. overloads.py deals with the other forms of a call.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

import towline
from towline._dlpack import Unheld
from towline._torch import (
    checks,
    dispatcher,
    dynamo,
    functional,
    lifetime,
    monitored,
    profiling,
    several,
    sparse,
)
from towline._torch.loopback import Loopback
from towline._torch.overloads import collective
from towline._torch.queue import CollectiveQueue, Start
from towline._torch.tensors import (
    Staging,
    Tensors,
    counts,
    has_no_data,
    is_summable_in_place,
    numeric,
)
from towline._torch.work import LoopbackTransfer, Reporter, Transfer, Work

OPERATORS = {
    int(getattr(dist.ReduceOp, name.upper())): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}
_SUM = dist.ReduceOp.SUM

# Whether the program may call wait_tensor() in place of wait(). Earlier versions never allow it.
_may_wait_by_tensor = getattr(c10d, "_allow_inflight_collective_as_graph_input", lambda: False)


def _operator(opts: Any) -> str:
    if (how := opts.reduceOp) is None or how == _SUM:
        return "sum"
    kind = getattr(how, "op", how)
    if name := OPERATORS.get(kind.value):
        return name
    raise ValueError(f"towline has no {kind}: use one of {', '.join(OPERATORS.values()).upper()}")


def _row(lists: Any) -> Tensors:
    """Returns the list with a tensor for each rank, which torch wraps in a second list."""
    row: Tensors = lists if isinstance(lists[0], Tensor) else lists[0]
    return row


def _counts(parts: Tensors, whole: Tensor) -> list[int] | None:
    return counts([part.numel() for part in parts], whole)


def _listed(tensors: Tensors | Tensor) -> Tensors:
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        checks.alike(tensors)
    return tensors


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not a list of {len(tensors)}")
    return tensors[0]


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, settings: Any) -> None:
        rank, size = settings.group_rank, settings.group_size
        super().__init__(rank, size)
        members = settings.global_ranks_in_group
        context = f" (ranks count within the group of {members})" if members else ""
        self._reporter = Reporter(context)
        self._store, self._name, self._description = settings.store, settings.group_id, ""
        self._rank, self._size = rank, size
        self._sequence_number, self._monitored_barriers = 0, count()
        self._loopback = Loopback()
        self.options = SimpleNamespace(
            backend="towline", global_ranks_in_group=members, group_name=settings.group_id
        )
        self.set_timeout(settings.timeout)
        node, pause = lifetime.node_for(size, self._seconds)
        try:
            self._group = towline.Group(
                settings.store, rank, size, node=node, name="torch", timeout=self._seconds
            )
        except towline.Error as error:
            raise self._reporter.translated(error) from error
        self._queue = CollectiveQueue(self._group, self._reporter)
        lifetime.register_queue(self._queue, node, pause)

    @collective(1)
    def allreduce(self, tensors: Tensors | Tensor, opts: Any) -> Work:
        tensors, op, queue = _listed(tensors), _operator(opts), self._queue
        tensor, alone = tensors[0], len(tensors) == 1
        if alone and op == "sum" and is_summable_in_place(tensor) and queue.is_clear():
            # Most calls are of this kind, and need none of the steps below.
            timeout = self._seconds_for(opts)
            if getattr(opts, "asyncOp", True) and not _may_wait_by_tensor():
                return queue.track(self._group.allreduce(tensor, timeout=timeout), tensors)
            return queue.finish(self._group.allreduce(Unheld(tensor), timeout=timeout), tensors)
        staging = Staging()
        if tensor.is_sparse:
            if op != "sum":
                raise ValueError(f"towline has no {op} of sparse tensors: use SUM, or to_dense()")
            for each in tensors:
                staging.note(each)
            start = partial(sparse.allreduce, self._group, tensors, staging)
            return self._run([start], staging, tensors, opts, in_steps=True)
        if alone:
            data = numeric(staging.one(tensor, read=True, write=True), op)
            return self._run([partial(self._group.allreduce, data, op=op)], staging, tensors, opts)
        several.check(tensor)
        rows = staging.joined(tensors, read=True).view(len(tensors), tensor.numel())
        staging.spread(rows[0], tensors)
        start = partial(several.allreduce, self._group, numeric(rows, op), op)
        return self._run([start], staging, tensors, opts)

    @collective(1)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        op, staging, starts = _operator(opts), Staging(), []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            data = numeric(staging.joined(alike, read=True, write=True), op)
            starts.append(partial(self._group.allreduce, data, op=op))
        return self._run(starts, staging, tensors, opts)

    @collective(1)
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, op, root, staging = _only(tensors), _operator(opts), self._root(opts), Staging()
        data = numeric(staging.one(tensor, read=True, write=root == self._rank), op)
        start = partial(self._group.reduce, data, root=root, op=op)
        return self._run([start], staging, [tensor], opts)

    @collective(1)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        tensors, root, staging = _listed(tensors), self._root(opts), Staging()
        if not 0 <= (index := opts.rootTensor) < len(tensors):
            raise ValueError(f"rootTensor is {index}: give an index below {len(tensors)}")
        data = staging.one(tensors[index], read=root == self._rank, write=root != self._rank)
        staging.spread(data, [*tensors[:index], *tensors[index + 1 :]])
        return self._run([partial(self._group.broadcast, data, root=root)], staging, tensors, opts)

    @collective(2)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """For each of several inputs, `outputs` has a list that gets all inputs of all ranks."""
        if len(inputs := _listed(inputs)) == 1:
            return self._allgather_lists([_row(outputs)], inputs, opts)
        checks.gathered(outputs, inputs, self._size)
        staging = Staging()
        data, out = staging.joined(inputs, read=True), staging.joined(outputs[0], write=True)
        for index, copy in enumerate(out.view(len(outputs[0]), inputs[0].numel())):
            staging.spread(copy, [row[index] for row in outputs[1:]])
        result = [part for row in outputs for part in row]
        return self._run([partial(self._group.allgather, data, out)], staging, result, opts)

    @collective(2)
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """`outputs` has a list for each rank."""
        return self._allgather_lists(list(zip(*outputs, strict=True)), inputs, opts)

    def _allgather_lists(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        staging, starts = Staging(), []
        for parts, tensor in zip(outputs, inputs, strict=True):
            checks.shares(parts, tensor, self._rank, self._size)
            data, out = staging.one(tensor, read=True), staging.joined(parts, write=True)
            shares, label = _counts(parts, out), checks.label(parts)
            starts.append(partial(self._group.allgather, data, out, counts=shares, label=label))
        return self._run(starts, staging, [part for row in outputs for part in row], opts)

    @collective(2)
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._all_gather_wholes([output], [tensor], opts)

    @collective(2)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._all_gather_wholes(outputs, inputs, opts)

    def _all_gather_wholes(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        staging, starts = Staging(), []
        for output, tensor in zip(outputs, inputs, strict=True):
            checks.whole(output, tensor, self._size)
            data, out = staging.one(tensor, read=True), staging.one(output, write=True)
            starts.append(partial(self._group.allgather, data, out))
        return self._run(starts, staging, outputs, opts)

    @collective(2)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        tensor, root, staging = _only(inputs), self._root(opts), Staging()
        start = partial(self._group.gather, staging.one(tensor, read=True), root=root)
        parts = _row(outputs) if root == self._rank else []
        if root == self._rank:
            checks.shares(parts, tensor, self._rank, self._size)
            out = staging.joined(parts, write=True)
            start = partial(start, out, counts=_counts(parts, out))
        return self._run([start], staging, parts, opts)

    @collective(2)
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, root, staging = _only(outputs), self._root(opts), Staging()
        data, shares, out = None, None, staging.one(output, write=True)
        if root == self._rank:
            checks.shares(parts := _row(inputs), output, self._rank, self._size)
            data = staging.joined(parts, read=True)
            shares = _counts(parts, data)
        start = partial(self._group.scatter, data, out, root=root, counts=shares)
        return self._run([start], staging, [output], opts)

    @collective(2)
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        output, parts, op, staging = _only(outputs), _row(inputs), _operator(opts), Staging()
        checks.shares(parts, output, self._rank, self._size)
        data = numeric(staging.joined(parts, read=True), op)
        out = numeric(staging.one(output, write=True), op)
        shares, label = _counts(parts, data), checks.label(parts)
        start = partial(self._group.reduce_scatter, data, out, op=op, counts=shares, label=label)
        return self._run([start], staging, [output], opts)

    @collective(2)
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._reduce_scatter_wholes([output], [tensor], opts)

    @collective(2)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._reduce_scatter_wholes(outputs, inputs, opts)

    def _reduce_scatter_wholes(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        op, staging, starts = _operator(opts), Staging(), []
        for output, tensor in zip(outputs, inputs, strict=True):
            checks.whole(tensor, output, self._size)
            data = numeric(staging.one(tensor, read=True), op)
            out = numeric(staging.one(output, write=True), op)
            starts.append(partial(self._group.reduce_scatter, data, out, op=op))
        return self._run(starts, staging, outputs, opts)

    @collective(2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        checks.length(inputs, self._size)
        for parts in (inputs, outputs):
            checks.shares(parts, inputs[self._rank], self._rank, self._size)
        staging = Staging()
        data, out = staging.joined(inputs, read=True), staging.joined(outputs, write=True)
        sent, received = _counts(inputs, data), _counts(outputs, out)
        start = partial(self._group.all_to_all, data, out, send_counts=sent, recv_counts=received)
        return self._run([start], staging, outputs, opts)

    @collective(4)
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any,
    ) -> Work:
        checks.splits(tensor, input_rows, output, output_rows, self._rank, self._size)
        staging = Staging()
        data, out = staging.one(tensor, read=True), staging.one(output, write=True)
        sent, received = counts(input_rows, data), counts(output_rows, out)
        start = partial(self._group.all_to_all, data, out, send_counts=sent, recv_counts=received)
        return self._run([start], staging, [output], opts)

    # torch also calls these methods by their earlier names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @collective(0)
    def barrier(self, opts: Any) -> Work:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return self._queue.completed([])
        return self._run([self._group.barrier], Staging(), [], opts)

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """The error names all missing ranks, whatever `wait_all_ranks` is."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        seconds = self._seconds if seconds is None or seconds < 0 else seconds or 1e-3
        limit = self._seconds and seconds and self._seconds + seconds
        try:
            monitored.barrier(self._group, next(self._monitored_barriers), seconds, limit)
        except towline.Error as error:
            raise self._reporter.translated(error) from error

    @profiling.recorded
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        if dispatcher.is_watched():
            return self._call_operator("send", tensors, dstRank, tag)
        tensor, rank, staging = _only(tensors), dstRank, Staging()
        if work := self._local_transfer(tensor, rank, tag, sending=True):
            return work
        data = staging.one(tensor, read=True)
        staging.copy_in()
        op = self._group.send(data, rank, tag=tag, timeout=None)
        self._reporter.history.sent = True
        what = f"the send to rank {rank} (tag {tag})"
        return Transfer(op, tensor, Staging(), self._reporter, what, self._timeout)

    @profiling.recorded
    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Work:
        if srcRank is not None and dispatcher.is_watched():
            return self._call_operator("recv", tensors, srcRank, tag)
        tensor, rank, staging = _only(tensors), srcRank, Staging()
        if work := self._local_transfer(tensor, rank, tag, sending=False):
            return work
        # A short message must leave the rest of the tensor as it was, so a copy is filled first.
        into = staging.one(tensor, read=True, write=True)
        if staging.copies:
            staging.copy_in()
            staging.hold()
        op = self._group.recv(into, rank, tag=tag, timeout=None)
        what = f"the receive from {'any rank' if rank is None else f'rank {rank}'} (tag {tag})"
        work = Transfer(op, tensor, staging, self._reporter, what, self._timeout)
        if _may_wait_by_tensor():
            c10d._register_work(tensor, work)
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if dispatcher.is_watched():
            return self._call_operator("recv_anysource", tensors, tag)
        return self.recv(tensors, None, tag)

    def _call_operator(self, method: str, *args: Any) -> Work:
        work: Work = dispatcher.call_operator(self, method, args)
        return work

    def boxed(self) -> Any:
        dispatcher.register(ProcessGroup)
        return super().boxed()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """Only the given ranks take part. Any other rank gets None."""
        if not ranks or len({*ranks} & {*range(self._size)}) != len(ranks):
            raise ValueError(f"cannot split off {ranks}: give distinct ranks below {self._size}")
        if self._rank not in (ranks := sorted(ranks)):
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        known = self.options.global_ranks_in_group or range(self._size)
        place = ranks.index(self._rank), len(ranks), [known[rank] for rank in ranks]
        store = dist.PrefixStore(f"{name}/", self._store)
        return _form(store, *place, timeout or self._timeout, name, group_desc)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """The processes get their ranks in the order in which they reach the store."""
        rank = (store.add("towline/merged ranks", 1) - 1) % size
        return _form(
            store, rank, size, [], timeout, group_name or f"{self._name}:merge", group_desc
        )

    def _local_transfer(
        self, tensor: Tensor, rank: int | None, tag: int, *, sending: bool
    ) -> Work | None:
        """Returns the work of a send or receive that involves no other rank, or else None."""
        self._sequence_number += 1
        if has_no_data(tensor):
            return self._queue.completed([tensor])
        if rank != self._rank:
            return None
        ended = self._loopback.post(tensor, tag, sending=sending)
        return LoopbackTransfer(ended, tensor, self._reporter, self._rank, self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self.options._timeout = timeout
        self._seconds = timeout.total_seconds() or None

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """As with Gloo, the collectives that have been started end first."""
        self._queue.join()
        lifetime.close(self._queue)

    def abort(self) -> None:
        lifetime.close(self._queue, abort=True)

    # torch forwards the following to a group's C++ backend, and a group in Python has none.

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """The ranks need not agree on a first number: all count from 0."""

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "towline"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _run(
        self,
        starts: Sequence[Start],
        staging: Staging,
        result: Tensors,
        opts: Any,
        in_steps: bool = False,
    ) -> Work:
        blocking = not getattr(opts, "asyncOp", True)
        work = self._queue.run(
            starts, staging, result, self._seconds_for(opts), blocking=blocking, in_steps=in_steps
        )
        # wait_tensor() finds only registered work, but torch never drops a Python work from its
        # registry when the program calls wait() instead. So the collective ends here.
        if _may_wait_by_tensor():
            work.wait()
        return work

    def _seconds_for(self, opts: Any) -> float | None:
        """torch's options have a negative timeout unless the program has set one."""
        given = opts.timeout
        return given.total_seconds() if given and given.days >= 0 else self._seconds

    def _root(self, opts: Any) -> int:
        root = int(opts.rootRank)
        if not 0 <= root < self._size:
            raise ValueError(f"the root is {root}: give a rank from 0 to {self._size - 1}")
        return root


def _form(
    store: Any,
    rank: int,
    size: int,
    members: list[int],
    timeout: timedelta,
    name: str,
    description: str | None,
) -> ProcessGroup:
    """Makes a group that torch's table of groups does not list."""
    place = {"group_rank": rank, "group_size": size, "global_ranks_in_group": members}
    group = ProcessGroup(SimpleNamespace(store=store, timeout=timeout, group_id=name, **place))
    group.setGroupDesc(description or "")
    return group


dynamo.exclude(ProcessGroup)
functional.register(ProcessGroup)
