"""xoscar's actors: making, finding and ending them, and their refs."""

import asyncio
import os
import pickle
import threading

import pytest
import xoscar as xo
from ports import free_port
from xoscar.core import ActorRef, LocalActorRef
from xoscar_actors import Counter, Gate
from xoscar_kit import (
    addresses,
    create,
    everywhere,
    module_environment,
    on_loop,
    shared_pool,
)

environment = module_environment()
pool = shared_pool(2)


@everywhere
@on_loop
async def test_uid_and_address_are_set_after_init(pool, index):
    class Early(Counter):
        def __init__(self):
            self.seen = self.uid, self.address

    ref = await create(pool, index, Early, uid=f"early é{index}")
    assert type(ref) is ActorRef
    assert (ref.uid, ref.address) == (f"early é{index}".encode(), (await addresses(pool))[index])
    assert await ref.get("seen") == (None, None)
    assert await ref.run(lambda self: (self.uid, self.address, self.ref())) == (
        ref.uid,
        ref.address,
        ref,
    )
    assert (await ref.pid() == os.getpid()) == (index == 0)
    assert Early.default_uid() == "Early"


@on_loop
async def test_base_takes_any_arguments_and_default_uid_is_random(pool):
    refs = [await xo.create_actor(xo.Actor, 1, b=2, address=pool.external_address) for _ in "ab"]
    assert [len(ref.uid) for ref in refs] == [32, 32]
    assert refs[0].uid != refs[1].uid


@on_loop
async def test_actor_is_built_at_the_address_and_other_keywords_reach_the_class(pool):
    for address in await addresses(pool):
        ref = await xo.create_actor(Counter, 3, address=address, allocate_strategy="mine", name="n")
        assert ref.address == address
        assert await ref.get("others") == {"allocate_strategy": "mine", "name": "n"}


@on_loop
async def test_uid_is_taken_within_one_pool_only(pool):
    first = await create(pool, 1, Counter, 1, uid="twin")
    with pytest.raises(xo.ActorAlreadyExist):
        await create(pool, 1, Counter, 9, uid=b"twin")
    second = await create(pool, 2, Counter, 2, uid="twin")
    assert (await first.get(), await second.get()) == (1, 2)
    await first.destroy()
    assert (await xo.has_actor(first), await xo.has_actor(second)) == (False, True)


@everywhere
@on_loop
async def test_failed_init_frees_its_uid(pool, index):
    class Broken(xo.Actor):
        def __init__(self):
            raise LookupError("no such model")

    with pytest.raises(LookupError, match="no such model"):
        await create(pool, index, Broken, uid=f"broken{index}")
    assert await (await create(pool, index, Counter, 4, uid=f"broken{index}")).get() == 4


@on_loop
async def test_arguments_of_an_actor_in_this_process_are_not_copied(pool):
    lock = threading.Lock()
    ref = await xo.create_actor(Counter, lock, address=pool.external_address)
    assert await ref.get() is lock


@on_loop
async def test_any_pool_finds_any_actor_by_each_form_of_arguments(pool):
    for index in 0, 1:
        ref = await create(pool, index, Counter, uid=(uid := f"found{index}"))
        for address in await addresses(pool):
            for args, kwargs in [
                ((address, uid), {}),
                ((uid,), {"address": address}),
                ((), {"address": address, "uid": uid.encode()}),
                ((ActorRef(address, uid),), {}),
            ]:
                assert await xo.actor_ref(*args, **kwargs) == ref
                assert xo.create_actor_ref(*args, **kwargs) == ActorRef(address, uid)


@on_loop
async def test_missing_actor_and_missing_arguments(pool):
    for address in await addresses(pool):
        with pytest.raises(xo.ActorNotExist):
            await xo.actor_ref(address, "nobody")
        unchecked = xo.create_actor_ref(address, "nobody")
        assert await xo.has_actor(unchecked) is False
        await unchecked.add.tell(1)
        for attempt in unchecked.get, unchecked.destroy:
            with pytest.raises(xo.ActorNotExist):
                await attempt()
    for kwargs in {"uid": "a"}, {"address": address}, {"address": address, "uid": "a", "x": 1}:
        with pytest.raises(ValueError):
            await xo.actor_ref(**kwargs)
    with pytest.raises(ValueError, match="address has to be provided"):
        await xo.create_actor(Counter)


@on_loop
async def test_main_pool_stands_in_for_the_actors_of_its_sub_pools(pool):
    ref = await create(pool, 2, Counter)
    unchecked = xo.create_actor_ref(pool.external_address, ref.uid)
    await unchecked.add.tell(1)
    assert await unchecked.add(1) == 2
    assert await xo.has_actor(unchecked) is True
    await xo.destroy_actor(unchecked)
    assert await xo.has_actor(ref) is False


@on_loop
async def test_address_without_a_pool_is_a_connection_error():
    address = f"127.0.0.1:{free_port()}"
    ref = xo.create_actor_ref(address, "a")
    attempts = ref.add(1), ref.add.tell(1), xo.has_actor(ref), xo.actor_ref(ref)
    attempts += xo.create_actor(Counter, address=address), xo.get_pool_config(address)
    for error in await asyncio.gather(*attempts, return_exceptions=True):
        assert isinstance(error, ConnectionError)


@everywhere
@on_loop
async def test_ref_is_a_value_that_follows_a_recreated_uid(pool, index):
    ref = await create(pool, index, Counter, 1, uid=f"again{index}")
    copy = pickle.loads(pickle.dumps(ref))
    assert {ref, copy, ActorRef(ref.address, ref.uid)} == {ref}
    assert ref not in (ActorRef(ref.address, "other"), ActorRef("elsewhere:1", ref.uid), ref.uid)
    assert await copy.add.send(1) == 2
    await xo.destroy_actor(ref)
    with pytest.raises(xo.ActorNotExist):
        await ref.get()
    await create(pool, index, Counter, 10, uid=ref.uid)
    assert (await ref.get(), await copy.get()) == (10, 10)


def test_ref_type_is_an_annotation_and_private_names_are_no_methods():
    assert xo.ActorRefType[Counter].__args__ == (ActorRef, Counter)
    assert not hasattr(ActorRef("host:1", "a"), "_private")


@everywhere
@on_loop
async def test_hooks_run_unlocked_while_the_actor_is_reachable(pool, index):
    class Hooked(Counter):
        async def __post_create__(self):
            await self.report("created")

        async def __pre_destroy__(self):
            await self.report("destroyed")

        async def report(self, what):
            async def call_back(witness, address, uid):
                witness.value += [what, await (await xo.actor_ref(address, uid)).add(1)]

            await self.others["witness"].run(call_back, self.address, self.uid)

    witness = await create(pool, 2, Counter, [])
    ref = await create(pool, index, Hooked, witness=witness)
    assert await witness.get() == ["created", 1]
    await ref.destroy()
    assert await witness.get() == ["created", 1, "destroyed", 2]
    assert await xo.has_actor(ref) is False


@everywhere
@on_loop
async def test_errors_of_hooks_are_passed_on_and_a_failed_destroy_leaves_the_actor(pool, index):
    class Fussy(Counter):
        async def __post_create__(self):
            1 / self.value

        async def __pre_destroy__(self):
            1 / (self.value - 1)

    with pytest.raises(ZeroDivisionError):
        await create(pool, index, Fussy, 0)
    ref = await create(pool, index, Fussy, 1)
    with pytest.raises(ZeroDivisionError):
        await ref.destroy()
    assert await ref.add(1) == 2
    await ref.destroy()
    assert await xo.has_actor(ref) is False


@everywhere
@on_loop
async def test_actor_that_destroys_itself_still_answers(pool, index):
    async def leave(self):
        await self.ref().destroy()
        return "goodbye"

    ref = await create(pool, index, Counter)
    assert await ref.run(leave) == "goodbye"
    assert await xo.has_actor(ref) is False


@on_loop
async def test_actor_creates_others_in_any_pool(pool):
    async def breed(self, address):
        child = await xo.create_actor(Counter, 5, address=address)
        return child.address, await child.add(1)

    parent = await create(pool, 1, Counter)
    for address in await addresses(pool):
        assert await parent.run(breed, address) == (address, 6)


@on_loop
async def test_local_ref_passes_arguments_uncopied_under_the_lock(pool):
    made = await create(pool, 0, Gate)
    ref = await xo.actor_ref(made)
    assert type(ref) is LocalActorRef and isinstance(ref, ActorRef) and ref == made
    assert "<weakref at" in repr(ref)
    assert type(await ref.run(lambda self: self.ref())) is LocalActorRef
    lock = threading.Lock()
    assert await ref.run(lambda self, given: given, lock) is lock
    await made.hold.tell()
    await ref.until_entered()
    await ref.note.tell("local")
    await ref.release()
    assert await ref.get("events") == ["hold began", "hold ended", "local"]
    assert not hasattr(ref, "no_such_method")
    remote = await create(pool, 1, Counter)
    assert type(await xo.actor_ref(remote)) is ActorRef
    assert await remote.run(lambda self, ref: type(ref).__name__, ref) == "ActorRef"
    assert await remote.run(lambda self: type(self.ref()).__name__) == "LocalActorRef"


@on_loop
async def test_debug_options_turn_local_refs_off_and_log_errors(pool, caplog):
    ref = await create(pool, 0, Counter)
    assert xo.get_debug_options() is None
    xo.debug.set_debug_options(options := xo.debug.DebugOptions())
    try:
        assert xo.get_debug_options() is options
        assert type(await xo.actor_ref(ref)) is ActorRef
        assert await ref.run(lambda self: type(self.ref())) is ActorRef
        with pytest.raises(TypeError):
            await ref.add("text")
        assert [r.exc_info[0] for r in caplog.records if r.name == "xoscar.debug"] == [TypeError]
    finally:
        xo.set_debug_options(None)
    assert type(await xo.actor_ref(ref)) is LocalActorRef


@pytest.mark.parametrize("timeout", ["actor_call", "process_message", "actor_lock"])
@on_loop
async def test_debug_timeouts_warn_of_a_slow_call(pool, caplog, monkeypatch, timeout):
    class Slow(xo.Actor):
        async def wait_for_warning(self):
            while not any(record.name == "xoscar.debug" for record in caplog.records):
                await asyncio.sleep(0.01)

    slow = await xo.create_actor(Slow, address=pool.external_address)
    monkeypatch.setenv("DEBUG_OSCAR", f'{{"{timeout}_timeout": 0.01}}')
    xo.debug.reload_debug_opts_from_env()
    try:
        await asyncio.wait_for(ActorRef(slow.address, slow.uid).wait_for_warning(), 20)
    finally:
        xo.set_debug_options(None)
    assert "wait_for_warning" in caplog.text


@on_loop
async def test_tell_to_another_process_gives_a_future(pool):
    ref = await create(pool, 1, Counter, 1)
    sent = await ref.add.tell(2)
    assert asyncio.isfuture(sent)
    await sent
    assert await ref.get() == 3


@everywhere
@on_loop
async def test_ref_works_from_another_thread(pool, index):
    ref = await create(pool, index, Counter, 1)

    async def elsewhere():
        other = await xo.create_actor(Counter, 2, address=ref.address)
        return await ref.add(await other.get())

    assert await asyncio.to_thread(asyncio.run, elsewhere()) == 3
