"""DLSlime's counters, which DLSLIME_OBS=1 turns on: RDMA endpoints' reads, writes and memory.

A call is counted as ended when the counters are next touched, so a snapshot after a wait() has it.
"""

import os
import threading
import weakref
from collections import Counter, deque
from typing import TYPE_CHECKING, Any, NamedTuple

from towline import Op
from towline.compat.dlslime._order import Step

if TYPE_CHECKING:
    from towline.compat.dlslime._pool import RDMAMemoryPool

ENABLED = os.environ.get("DLSLIME_OBS", "").strip() == "1"

_OPS = "read", "write", "write_with_imm", "send", "recv", "imm_recv"
# The name of each counter for one kind of call, and that of its sum.
_OF_CALLS = {
    "assign": "assign_total",
    "batch": "batch_total",
    "submitted_bytes": "submitted_bytes_total",
    "completed_bytes": "completed_bytes_total",
    "failed_bytes": "failed_bytes_total",
    "pending": "pending_ops",
    "errors": "error_total",
}
_OF_POSTS = {
    name: f"{name}_total" for name in ("post_batch", "post_wr", "post_bytes", "post_failures")
}


class _Call(NamedTuple):
    counts: Counter[str]
    size: int
    last: Step


pools: "weakref.WeakSet[RDMAMemoryPool]" = weakref.WeakSet()
_lock = threading.Lock()
_nics: dict[str, dict[str, Counter[str]]] = {}  # By device, and then by kind of call.
_pending: deque[_Call] = deque()


def obs_enabled() -> bool:
    return ENABLED


def record(device: str, op: str, sizes: list[int], last: Step | None) -> None:
    """Counts a call with rows of those sizes. One without a step was never queued."""
    size = sum(sizes)
    with _lock:
        counts = _nics.setdefault(device, {}).setdefault(op, Counter())
        counts.update(assign=len(sizes), batch=1, submitted_bytes=size)
        if last is None:
            counts.update(failed_bytes=size, errors=1, post_failures=1)
            return
        counts.update(pending=1, post_batch=1, post_wr=len(sizes), post_bytes=size)
        _pending.append(_Call(counts, size, last))
        _settle(2)  # More than is added, so that ended calls do not pile up.


def _settle(most: int) -> None:
    for _ in range(min(most, len(_pending))):
        call = _pending.popleft()
        outcome = call.last.outcome
        if outcome is None or (isinstance(outcome, Op) and not outcome.done()):
            _pending.append(call)
        elif isinstance(outcome, Op) and outcome.exception() is None:
            call.counts.update(pending=-1, completed_bytes=call.size)
        else:
            call.counts.update(pending=-1, failed_bytes=call.size, errors=1)


def obs_snapshot() -> dict[str, Any]:
    if not ENABLED:
        return {"enabled": False}
    lengths = [entry.length for pool in list(pools) for entry in list(pool._by_handle.values())]
    with _lock:
        _settle(len(_pending))
        every = [each for by_op in _nics.values() for each in by_op.items()]
        summary: dict[str, Any] = _totals([counts for _, counts in every], _OF_CALLS)
        summary["pending_by_op"] = {
            op: sum(counts["pending"] for kind, counts in every if kind == op) for op in _OPS
        }
        nics = [_describe(device, by_op) for device, by_op in _nics.items()]
    for prefix, sizes in ("", lengths), ("user_", lengths), ("sys_", []):
        summary |= {f"{prefix}mr_count": len(sizes), f"{prefix}mr_bytes": sum(sizes)}
    return {"enabled": True, "summary": summary, "nics": nics}


def _totals(counters: list[Counter[str]], names: dict[str, str]) -> dict[str, Any]:
    return {total: sum(counts[name] for counts in counters) for name, total in names.items()}


def _describe(device: str, by_op: dict[str, Counter[str]]) -> dict[str, Any]:
    names = _OF_CALLS | _OF_POSTS
    nic = {"nic": device, "nic_bdf": "", **_totals(list(by_op.values()), names)}
    nic["cq_errors_total"] = nic["error_total"] - nic["post_failures_total"]
    if by_op:
        nic["by_op"] = {op: {name: counts[name] for name in names} for op, counts in by_op.items()}
    return nic


def obs_reset_for_test() -> None:
    """Forgets all calls so far, also those that are pending."""
    with _lock:
        _pending.clear()
        for by_op in _nics.values():
            by_op.clear()


def obs_register_nic_for_test(name: str) -> int:
    """Gives the device's place in the snapshot's list."""
    with _lock:
        _nics.setdefault(name, {})
        return list(_nics).index(name)
