"""A Group in the shape of torch's ProcessGroup.

torch calls these methods by name, from Python and from C++. Most take their tensors in a list that
has one entry. Programs may leave out that list, and give a root or an operator for the options.
"""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import towline
from towline._torch import lifetime
from towline._torch.tensors import (
    Copies,
    Tensors,
    counts,
    joined_source,
    joined_target,
    numeric,
    plain,
    shared_out,
    source,
    target,
)
from towline._torch.work import Barrier, Transfer, Work, translated

OPERATORS = {
    int(getattr(dist.ReduceOp, name.upper())): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}


def _operator(opts: Any) -> str:
    how = getattr(opts, "reduceOp", opts)
    kind = dist.ReduceOp.SUM if how is None else getattr(how, "op", how)
    if name := OPERATORS.get(int(kind)):
        return name
    raise ValueError(f"towline has no {kind}: use one of {', '.join(OPERATORS.values()).upper()}")


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _row(lists: Any) -> Tensors:
    """The one list of a tensor for each rank."""
    row: Tensors = lists if isinstance(lists[0], Tensor) else lists[0]
    return row


def _all(ops: Sequence[towline.Op[Any]]) -> towline.Op[Any]:
    return ops[0] if len(ops) == 1 else towline.gather(ops)


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"towline takes one tensor from each rank, not a list of {len(tensors)}")
    return tensors[0]


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, settings: Any) -> None:
        rank, size = settings.group_rank, settings.group_size
        super().__init__(rank, size)
        members = settings.global_ranks_in_group
        self._context = f" (ranks count within the group of {members})" if members else ""
        self._store, self._name, self._description = settings.store, settings.group_id, ""
        self._latest: towline.Op[Any] | None = None
        self.set_timeout(settings.timeout)
        node = lifetime.node_for(size)
        try:
            self._group = towline.Group(
                settings.store, rank, size, node=node, name="torch", timeout=self._seconds
            )
        except towline.Error as error:
            raise translated(error, self._context) from error
        lifetime.enlist(self._group, node)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensor, op, timeout = _only(tensors), _operator(opts), self._timeout(opts)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op, opts)
        copies: Copies = []
        data = numeric(target(tensor, copies), op)
        return self._work(
            self._group.allreduce(data, op=op, timeout=timeout), [tensor], copies, opts
        )

    def _allreduce_sparse(self, tensor: Tensor, op: str, opts: Any) -> Work:
        """Blocks, since what the ranks exchange second depends on what they exchange first."""
        if op != "sum":
            raise ValueError(f"towline has no {op} of sparse tensors: use SUM, or to_dense()")
        mine = tensor.detach().coalesce()
        indices, values = mine.indices().T, mine.values()
        lengths = torch.empty(self._group.size, dtype=torch.int64, device="cpu")
        self.all_gather_single(lengths, lengths.new_tensor([len(values)]), opts).wait()
        rows = lengths.tolist()
        wholes = [part.new_empty(sum(rows), *part.shape[1:]) for part in (indices, values)]
        self._allgather_lists([w.split(rows) for w in wholes], [indices, values], opts).wait()
        total = torch.sparse_coo_tensor(wholes[0].T, wholes[1], mine.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return self._work(towline.gather([]), [tensor], [], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op, timeout = _operator(opts), self._timeout(opts)
        copies: Copies = []
        ops = []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            data = numeric(shared_out(joined_source(alike), alike, copies), op)
            ops.append(self._group.allreduce(data, op=op, timeout=timeout))
        return self._work(_all(ops), tensors, copies, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, op, root = _only(tensors), _operator(opts), _root(opts)
        copies: Copies = []
        data = numeric(target(tensor, copies) if root == self._group.rank else source(tensor), op)
        started = self._group.reduce(data, root=root, op=op, timeout=self._timeout(opts))
        return self._work(started, [tensor], copies, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        copies: Copies = []
        data = plain(source(tensor) if root == self._group.rank else target(tensor, copies))
        started = self._group.broadcast(data, root=root, timeout=self._timeout(opts))
        return self._work(started, [tensor], copies, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._allgather_lists([_row(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        return self._allgather_lists(list(zip(*outputs, strict=True)), inputs, opts)

    def _allgather_lists(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        copies: Copies = []
        ops = []
        for parts, tensor in zip(outputs, inputs, strict=True):
            out = plain(joined_target(parts, copies))
            shares, timeout = self._shares(parts, out), self._timeout(opts)
            data = plain(source(tensor))
            ops.append(self._group.allgather(data, out, counts=shares, timeout=timeout))
        return self._work(_all(ops), [part for row in outputs for part in row], copies, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        copies: Copies = []
        ops = []
        for output, tensor in zip(outputs, inputs, strict=True):
            data, out = plain(source(tensor)), plain(target(output, copies))
            ops.append(self._group.allgather(data, out, timeout=self._timeout(opts)))
        return self._work(_all(ops), outputs, copies, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        data, root = plain(source(_only(inputs))), _root(opts)
        copies: Copies = []
        parts = _row(outputs) if root == self._group.rank else []
        out = plain(joined_target(parts, copies)) if parts else None
        shares, timeout = self._shares(parts, out), self._timeout(opts)
        started = self._group.gather(data, out, root=root, counts=shares, timeout=timeout)
        return self._work(started, parts, copies, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        copies: Copies = []
        out, root = plain(target(_only(outputs), copies)), _root(opts)
        parts = _row(inputs) if root == self._group.rank else []
        data = plain(joined_source(parts)) if parts else None
        shares, timeout = self._shares(parts, data), self._timeout(opts)
        started = self._group.scatter(data, out, root=root, counts=shares, timeout=timeout)
        return self._work(started, outputs, copies, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        op, timeout = _operator(opts), self._timeout(opts)
        copies: Copies = []
        out = numeric(target(_only(outputs), copies), op)
        data = numeric(joined_source(_row(inputs)), op)
        shares = self._shares(_row(inputs), data)
        started = self._group.reduce_scatter(data, out, op=op, counts=shares, timeout=timeout)
        return self._work(started, outputs, copies, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op, timeout = _operator(opts), self._timeout(opts)
        copies: Copies = []
        ops = []
        for output, tensor in zip(outputs, inputs, strict=True):
            data, out = numeric(source(tensor), op), numeric(target(output, copies), op)
            ops.append(self._group.reduce_scatter(data, out, op=op, timeout=timeout))
        return self._work(_all(ops), outputs, copies, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        copies: Copies = []
        data, out = plain(joined_source(inputs)), plain(joined_target(outputs, copies))
        started = self._group.all_to_all(
            data,
            out,
            send_counts=self._shares(inputs, data),
            recv_counts=self._shares(outputs, out),
            timeout=self._timeout(opts),
        )
        return self._work(started, outputs, copies, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        copies: Copies = []
        data, out = plain(source(tensor)), plain(target(output, copies))
        started = self._group.all_to_all(
            data,
            out,
            send_counts=counts(self._split(tensor, input_rows), data),
            recv_counts=counts(self._split(output, output_rows), out),
            timeout=self._timeout(opts),
        )
        return self._work(started, [output], copies, opts)

    # Their names in earlier versions of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None) -> Work:
        self._latest = self._group.barrier(timeout=self._timeout(opts))
        return Barrier(self._latest, [], [], self._context)

    def send(self, tensors: Tensors, rank: int, tag: int = 0) -> Work:
        tensor = _only(tensors)
        op = self._group.send(source(tensor), rank, tag=tag, timeout=None)
        return self._transfer(op, tensor, [], f"the send to rank {rank} (tag {tag})")

    def recv(self, tensors: Tensors, rank: int | None, tag: int = 0) -> Work:
        tensor = _only(tensors)
        copies: Copies = []
        op = self._group.recv(target(tensor, copies), rank, tag=tag, timeout=None)
        sender = "any rank" if rank is None else f"rank {rank}"
        return self._transfer(op, tensor, copies, f"the receive from {sender} (tag {tag})")

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._patience = timeout
        self._seconds = timeout.total_seconds() or None

    def shutdown(self) -> None:
        """As with Gloo, the collectives that have been started end first."""
        with contextlib.suppress(towline.Error):
            if self._latest:
                self._latest.wait()
        lifetime.close(self._group)

    def abort(self) -> None:
        lifetime.close(self._group, abort=True)

    # torch has these only for a group with backends, which one that is written in Python lacks.

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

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

    def _work(self, op: towline.Op[Any], result: Tensors, copies: Copies, opts: Any) -> Work:
        self._latest = op
        work = Work(op, result, copies, self._context)
        if copies and getattr(opts, "asyncOp", True):
            work.settle_in_background()
        return work

    def _transfer(self, op: towline.Op[Any], tensor: Tensor, copies: Copies, what: str) -> Work:
        work = Transfer(op, [tensor], copies, self._context)
        work.what, work.patience = what, self._patience
        if copies:
            work.settle_in_background()
        return work

    def _timeout(self, opts: Any) -> float | None:
        given = getattr(opts, "timeout", None)
        return given.total_seconds() if given and given.days >= 0 else self._seconds

    def _shares(self, parts: Tensors, whole: Tensor | None) -> list[int] | None:
        if whole is None:
            return None
        if len(parts) != self._group.size:
            raise ValueError(
                f"the list has {len(parts)} tensors: give one for each of {self._group.size} ranks"
            )
        return counts([part.numel() for part in parts], whole)

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> Sequence[int]:
        size, total = self._group.size, len(tensor)
        if (len(rows), sum(rows)) != (size, total) if rows else total % size:
            raise ValueError(
                f"a tensor of {total} rows cannot be split {list(rows) or 'evenly'} among {size} "
                "ranks: give a number of rows for each, which add up to the whole"
            )
        return rows
