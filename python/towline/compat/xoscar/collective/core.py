"""Collectives for actors, on a towline Group that the process's RankActor holds.

Arrays are filled in place, and are taken as the memory that they occupy, whatever their shape. A
`root` is a rank of the named group. Each function lets the process's other actors run meanwhile.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import towline
from towline.compat._gpu import gpu_array, on_host

from .. import _addresses
from ..api import Actor, create_actor
from . import common
from .common import CollectiveReduceOp
from .utils import convert_data_to_np_array, get_rank_address_via_env

_RENDEZVOUS_TIMEOUT = 300.0
_SUM = CollectiveReduceOp.SUM
_NO_RANK = "this process has no rank: call init_process_group() in it, with its pool's address"


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except towline.Error as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


class RankActor(Actor):
    """Holds the groups of its process. init_process_group() makes it."""

    def __init__(
        self, rank: int, world: int, backend: str = "gloo", device_id: int | None = None
    ) -> None:
        if backend != "gloo":
            raise AssertionError(f'the backend is "gloo", for GPU arrays too, not {backend!r}')
        self._rank, self._world, self._backend, self._device_id = rank, world, backend, device_id
        self._groups: dict[str, towline.Group] = {}
        self._token = _addresses.token()

    async def __post_create__(self) -> None:
        keys = common.RENDEZVOUS_MASTER_IP_ENV_KEY, common.RENDEZVOUS_MASTER_PORT_ENV_KEY
        host, port = (os.environ.get(key, "").strip() for key in keys)
        if not (host and port):
            raise ValueError(f"set {keys[0]} and {keys[1]} to where rank 0 is to serve the others")
        place = f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
        with _as_runtime_error():
            if self._rank == 0:
                self._store = towline.serve_store(place, token=self._token)
            else:
                url = f"tcp://{place}"
                self._store = await asyncio.to_thread(
                    towline.open_store, url, token=self._token, timeout=_RENDEZVOUS_TIMEOUT
                )
        try:
            await self._form("default", self._rank, self._world)
        except BaseException:
            self._store.close()
            raise
        os.environ[common.RANK_ADDRESS_ENV_KEY] = self.address

    async def __pre_destroy__(self) -> None:
        closings = [group.close() for group in self._groups.values()]
        await asyncio.gather(*closings, return_exceptions=True)
        self._store.close()

    async def _form(self, name: str, rank: int, size: int) -> None:
        with _as_runtime_error():
            node = towline.Node(token=self._token) if self._token else None
            self._groups[name] = await asyncio.to_thread(
                towline.Group,
                self._store,
                rank,
                size,
                node=node,
                name=name,
                timeout=_RENDEZVOUS_TIMEOUT,
            )

    def rank(self) -> int:
        """This process's rank among all."""
        return self._rank

    def world(self) -> int:
        """How many ranks there are."""
        return self._world

    def backend(self) -> str:
        """Always "gloo"."""
        return self._backend

    def device_id(self) -> int | None:
        """What init_process_group() was given."""
        return self._device_id

    async def new_group(self, ranks: Sequence[int]) -> str | None:
        """See the function of this name."""
        members = sorted(ranks)
        if len(set(members)) < len(members) or not all(0 <= r < self._world for r in members):
            raise AssertionError(f"ranks are distinct, from 0 to {self._world - 1}, unlike {ranks}")
        if self._rank not in members:
            return None
        if len(members) == self._world:
            return "default"
        name = hashlib.sha256(" ".join(map(str, members)).encode()).hexdigest()[:40]
        if name not in self._groups:
            await self._form(name, members.index(self._rank), len(members))
        return name


async def init_process_group(
    rank: int,
    world_size: int,
    backend: str = "gloo",
    device_id: int | None = None,
    address: str | None = None,
) -> None:
    """Gives a rank to the pool at `address` (COLLECTIVE_RANK_ADDRESS), and waits for the others.

    They meet at COLLECTIVE_MASTER_IP and COLLECTIVE_MASTER_PORT, where rank 0 serves.
    """
    address = address or get_rank_address_via_env(common.RANK_ADDRESS_ENV_KEY, _NO_RANK)
    arguments = rank, world_size, backend, device_id
    await create_actor(RankActor, *arguments, address=address, uid=RankActor.default_uid())


def _rank_actor() -> Any:
    address = get_rank_address_via_env(common.RANK_ADDRESS_ENV_KEY, _NO_RANK)
    if actor_host := _addresses.actor_hosts.get((address, b"RankActor")):
        return actor_host.actor
    raise RuntimeError(_NO_RANK)


async def new_group(ranks: Sequence[int]) -> str | None:
    """Forms a group of those ranks, renumbered in order. Gives its name, or to outsiders None."""
    name: str | None = await _rank_actor().ref().new_group(ranks)
    return name


@contextlib.contextmanager
def _group(name: str, stream: object) -> Iterator[towline.Group]:
    groups = _rank_actor()._groups
    if stream is not None:
        raise AssertionError("`stream` is for NCCL, which towline does not have: leave it out")
    if name not in groups:
        raise KeyError(f"this rank is in no group named {name!r}: use what new_group() gave it")
    with _as_runtime_error():
        yield groups[name]


def _array(data: Any) -> Any:
    array = gpu_array(data)
    return convert_data_to_np_array(data) if array is None else array


def _source(data: Any) -> Any:
    return _array(data).ravel("K")


def _target(data: Any, size: int | None = None) -> Any:
    array = _array(data)
    if not array.flags.forc:
        raise ValueError("recv_data must be contiguous, to be filled in place: pass a copy")
    return array.ravel("K")[:size]


def _operator(op: CollectiveReduceOp) -> str:
    return CollectiveReduceOp(op).name.lower()


async def allreduce(
    send_data: Any,
    recv_data: Any,
    op: CollectiveReduceOp = _SUM,
    tag: int = 0,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Combines every rank's `send_data` into every rank's `recv_data`."""
    with _group(group_name, stream) as group:
        data = _source(send_data)
        await group.allreduce(data, _target(recv_data, data.size), op=_operator(op), tag=tag)


async def reduce(
    send_data: Any,
    recv_data: Any,
    op: CollectiveReduceOp = _SUM,
    root: int = 0,
    tag: int = 0,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Combines every rank's `send_data` into the root's `recv_data`."""
    with _group(group_name, stream) as group:
        data = _source(send_data)
        out = _target(recv_data, data.size) if group.rank == root else None
        await group.reduce(data, out, op=_operator(op), root=root, tag=tag)


async def allgather(
    send_data: Any, recv_data: Any, tag: int = 0, group_name: str = "default", stream: object = None
) -> None:
    """Puts every rank's `send_data` end to end in every rank's `recv_data`."""
    with _group(group_name, stream) as group:
        data = _source(send_data)
        await group.allgather(data, _target(recv_data, data.size * group.size), tag=tag)


async def gather(
    send_data: Any,
    recv_data: Any,
    root: int = 0,
    tag: int = 0,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Puts every rank's `send_data` end to end in the root's `recv_data`."""
    with _group(group_name, stream) as group:
        data = _source(send_data)
        out = _target(recv_data, data.size * group.size) if group.rank == root else None
        await group.gather(data, out, root=root, tag=tag)


async def scatter(
    send_data: Sequence[Any],
    recv_data: Any,
    root: int = 0,
    tag: int = 0,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Puts item i of the root's `send_data` in rank i's `recv_data`."""
    with _group(group_name, stream) as group:
        data = None
        if group.rank == root:
            items = [on_host(_source(item)) for item in send_data]
            if len({(item.dtype, item.size) for item in items}) > 1:
                raise ValueError("the items of send_data differ: give them one dtype and size")
            data = np.concatenate(items)
        await group.scatter(data, _target(recv_data), root=root, tag=tag)


async def reduce_scatter(
    send_data: Any,
    recv_data: Any,
    recv_elems: Sequence[int],
    op: CollectiveReduceOp = _SUM,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Combines every rank's `send_data`, and gives rank i the ith run, `recv_elems[i]` long."""
    with _group(group_name, stream) as group:
        out = _target(recv_data, recv_elems[group.rank])
        await group.reduce_scatter(_source(send_data), out, op=_operator(op), counts=recv_elems)


async def alltoall(
    send_data: Any, recv_data: Any, tag: int = 0, group_name: str = "default", stream: object = None
) -> None:
    """Puts block j of rank i's `send_data` in block i of rank j's `recv_data`."""
    with _group(group_name, stream) as group:
        data = _source(send_data)
        await group.all_to_all(data, _target(recv_data, data.size), tag=tag)


async def broadcast(
    send_data: Any,
    recv_data: Any,
    root: int = 0,
    tag: int = 0,
    group_name: str = "default",
    stream: object = None,
) -> None:
    """Puts the root's `send_data`, or if that is None its `recv_data`, in every `recv_data`."""
    with _group(group_name, stream) as group:
        out = _target(recv_data)
        if group.rank == root and send_data is not None:
            out.view(np.uint8)[:] = on_host(_source(send_data).view(np.uint8)[: out.nbytes])
        await group.broadcast(out, root=root, tag=tag)
