"""xoscar's bulk copies, its awaitable files, and its contexts."""

import copy
import io
import pickle

import numpy as np
import pytest
import xoscar as xo
from xoscar import context
from xoscar.aio import AioFileObject
from xoscar.core import BufferRef, FileObjectRef
from xoscar_actors import Counter, Growing
from xoscar_kit import create, everywhere, module_environment, on_loop, shared_pool, until

environment = module_environment()
pool = shared_pool(1)


def noise(size):
    return np.random.default_rng(size).integers(1, 256, size, np.uint8)


@pytest.mark.parametrize("block_size", [None, 100_000])
@pytest.mark.parametrize("sender, receiver", [(0, 1), (1, 0), (1, 1)])
@on_loop
async def test_buffers_fill_from_their_start(pool, sender, receiver, block_size):
    def reserve(self, sizes):
        self.value = [np.zeros(size + 2, np.uint8) for size in sizes]
        return [xo.buffer_ref(self.address, buffer) for buffer in self.value]

    sources = [noise(size) for size in (0, 1, 1000, (4 << 20) + 1)]
    source, owner = await create(pool, sender, Counter), await create(pool, receiver, Counter)
    refs = await owner.run(reserve, [len(each) for each in sources])
    await source.run(lambda self, *args: xo.copy_to(*args), sources, refs, block_size)
    for sent, filled in zip(sources, await owner.get(), strict=True):
        assert filled.tobytes() == sent.tobytes() + bytes(2)


@everywhere
@on_loop
async def test_files_go_from_position_to_position(pool, index, tmp_path):
    async def reserve(self, path):
        self.value = AioFileObject(open(path, "wb"))  # noqa: SIM115
        await self.value.write(b"head ")
        return xo.file_object_ref(self.address, self.value)

    data = noise(250_001).tobytes()
    owners = [await create(pool, index, Counter) for _ in range(2)]
    refs = [await owner.run(reserve, tmp_path / str(i)) for i, owner in enumerate(owners)]
    assert isinstance(refs[0], FileObjectRef) and len(refs[0].uid) == 32
    sources = [AioFileObject(io.BytesIO(data)), AioFileObject(io.BytesIO())]
    await sources[0].seek(3)
    await xo.copy_to(sources, refs, block_size=100_000)
    for owner in owners:
        await owner.run(lambda self: self.value.close())
    assert [(tmp_path / name).read_bytes() for name in "01"] == [b"head " + data[3:], b"head "]


@on_loop
async def test_ref_does_not_keep_its_buffer_even_after_a_copy(pool):
    def is_gone():
        try:
            BufferRef.get_buffer(ref)
        except KeyError:
            return True

    buffer = np.zeros(8, np.uint8)
    ref = pickle.loads(pickle.dumps(xo.buffer_ref(pool.external_address, buffer)))
    assert (type(ref), ref.address, len(ref.uid)) == (BufferRef, pool.external_address, 32)
    assert BufferRef.get_buffer(ref) is buffer
    await xo.copy_to([noise(8)], [ref])
    del buffer
    await until(is_gone)


REFUSED = pytest.mark.ours  # The real library copies nothing, and drops the error.


def assigned(source, target):
    try:
        target[: len(source)] = source
    except (TypeError, ValueError) as error:
        return type(error)
    return target


@pytest.mark.parametrize(
    "source, target",
    [
        (np.float64([1.5, 2.5]), np.zeros(4, np.float32)),
        (np.int32([1, 2]), np.zeros(2, np.float32)),
        (np.int32([1, 2]), np.zeros(2, ">i4")),
        (np.arange(6).reshape(2, 3).T, np.zeros((3, 2), int)),
        (np.arange(6).reshape(3, 2), np.zeros((3, 2), int, order="F")),
        (np.arange(8)[::2], np.zeros(5, int)),
        (np.arange(2), np.zeros((2, 2), int)),
        pytest.param(np.arange(6).reshape(2, 3), np.zeros(6, int), marks=REFUSED),
        pytest.param(b"bytes", np.zeros(8, np.uint8), marks=REFUSED),
        (b"bytes", Growing(2)),
        (b"bytes", Growing(8)),
    ],
)
@on_loop
async def test_copy_converts_or_refuses_as_assigning_a_slice_does(pool, source, target):
    expected = assigned(source, copy.deepcopy(target))
    owner = await create(pool, 1, Counter, target)
    await owner.run(lambda self: setattr(self, "value", copy.deepcopy(self.value)))  # Writable.
    ref = await owner.run(lambda self: xo.buffer_ref(self.address, self.value))
    if isinstance(expected, type):
        with pytest.raises(expected):
            await xo.copy_to([source], [ref])
    else:
        await xo.copy_to([source], [ref])
        assert np.array_equal(await owner.get(), expected)


@pytest.mark.ours  # The real library needs UCXX for this.
@on_loop
async def test_copy_to_a_ucx_address_moves_bytes(pool):
    source, target = np.float32([1, 2]), np.zeros(8, np.uint8)
    await xo.copy_to([source], [xo.buffer_ref(f"ucx://{pool.external_address}", target)])
    assert target.tobytes() == source.tobytes()


@pytest.mark.ours
@on_loop
async def test_copy_to_a_buffer_that_is_gone_or_too_small_fails(pool):
    small = np.zeros(4, np.uint8)
    with pytest.raises(ValueError):
        await xo.copy_to([noise(8)], [xo.buffer_ref(pool.external_address, small)])
    assert not small.any()
    with pytest.raises(KeyError, match="did not keep"):
        await xo.copy_to([noise(8)], [xo.buffer_ref(pool.external_address, noise(8))])


@on_loop
async def test_copy_checks_its_arguments():
    data = noise(8)
    here, there = xo.buffer_ref("127.0.0.1:1", data), xo.buffer_ref("127.0.0.1:2", data)
    for sources, refs in ([], [here]), ([data], []):
        with pytest.raises(ValueError, match="Nothing to transfer"):
            await xo.copy_to(sources, refs)
    for args in ([data, data], [here, there]), ([data, data], [here]), ([data], [here], 0):
        with pytest.raises(AssertionError):
            await xo.copy_to(*args)


@on_loop
async def test_aio_file_object_wraps_a_file(tmp_path):
    path = str(tmp_path / "file")
    async with AioFileObject(raw := open(path, "w+")) as file:
        assert (file.readable(), file.mode, file.name, file.closed) == (True, "w+", path, False)
        assert await file.write("one\ntwo\nthree\n") == await file.tell() == 14
        await file.flush()
        await file.seek(0)
        assert (await file.read(2), await file.readline()) == ("on", "e\n")
        assert [line async for line in file] == ["two\n", "three\n"]
    assert raw.closed


@on_loop
async def test_one_context_has_the_functions_as_methods(pool):
    client = context.get_context()
    assert client is context.get_context() and type(client) is context.ClientActorContext
    ref = await client.create_actor(Counter, uid="by context", address=pool.external_address)
    assert await client.actor_ref(ref.address, "by context") == ref
    assert (await client.get_pool_config(ref.address)).get_external_addresses()[0] == ref.address
    await client.destroy_actor(ref)
    assert await client.has_actor(ref) is False
    assert not hasattr(client, "create_actor_pool")
    with pytest.raises(ValueError, match="address has to be provided"):
        await client.get_pool_config(None)


@on_loop
async def test_base_context_only_makes_refs():
    base, ref, data = context.BaseActorContext(), xo.ActorRef("host:1", "a"), noise(1)
    assert base.support_allocate_strategy is False
    assert await base.kill_actor(ref) is None
    assert BufferRef.get_buffer(base.buffer_ref("host:1", data)) is data
    assert base.file_object_ref("host:1", AioFileObject(io.BytesIO())).address == "host:1"
    for call in [
        base.create_actor(Counter),
        base.has_actor(ref),
        base.destroy_actor(ref),
        base.send(ref, ()),
        base.actor_ref(ref),
        base.wait_actor_pool_recovered("host:1"),
        base.get_pool_config("host:1"),
        base.copy_to_buffers([], []),
        base.copy_to_fileobjs([], []),
    ]:
        with pytest.raises(NotImplementedError):
            await call


@on_loop
async def test_registered_context_gets_every_request_of_its_scheme():
    made = []

    class Echo(context.BaseActorContext):
        def __init__(self, address):
            made.append(address)

    def echo(name):
        async def method(self, *args, **kwargs):
            return name, args, kwargs

        return method

    names = "create_actor has_actor destroy_actor kill_actor actor_ref send get_pool_config"
    for name in [
        *names.split(),
        "wait_actor_pool_recovered",
        "copy_to_buffers",
        "copy_to_fileobjs",
    ]:
        setattr(Echo, name, echo(name))

    a, b = "echo://a", "echo://b"
    with pytest.raises(KeyError):
        await xo.get_pool_config(a)
    with pytest.raises(AssertionError):
        context.register_backend_context("echo", dict)
    context.register_backend_context("echo", Echo)
    assert await xo.get_pool_config(a) == ("get_pool_config", (a,), {})
    assert await xo.create_actor(Counter, 1, uid="u", address=b, k=2) == (
        "create_actor",
        (Counter, 1),
        {"uid": "u", "address": b, "k": 2},
    )
    ref = xo.ActorRef(b, "u")
    for name in "has_actor", "destroy_actor", "kill_actor", "actor_ref":
        assert await getattr(xo, name)(ref) == (name, (ref,), {})
    assert await ref.add.tell(1) == (
        "send",
        (ref, ("add", 0, (1,), {})),
        {"wait_response": False, "profiling_context": None},
    )
    assert await xo.wait_actor_pool_recovered(b, a) == ("wait_actor_pool_recovered", (b, a), {})
    refs = [xo.buffer_ref(a, noise(1))]
    assert await xo.copy_to(["x"], refs) == ("copy_to_buffers", (["x"], refs, None), {})
    refs = [xo.file_object_ref(a, AioFileObject(io.BytesIO()))]
    assert await xo.copy_to(["x"], refs, 5) == ("copy_to_fileobjs", (["x"], refs, 5), {})
    assert made == [a]
