"""Calls to xoscar's actors: their order, forms, values, errors and cancellation."""

import asyncio
import errno
import gc
import os
import sys
import threading
import time

import numpy as np
import pytest
import xoscar as xo
from xoscar.batch import extensible
from xoscar.context import get_context
from xoscar_actors import Counter, Gate
from xoscar_kit import create, everywhere, module_environment, on_loop, shared_pool, until

environment = module_environment()
pool = shared_pool(2)


@everywhere
@on_loop
async def test_one_call_runs_at_a_time_in_order_unless_it_has_no_lock(pool, index):
    ref = await create(pool, index, Gate)
    calls = asyncio.gather(ref.hold("a"), ref.note("b"), ref.hold("c"), ref.note("d"))
    assert await ref.until_entered() == ["a began"]
    await ref.release()
    assert await calls == ["a", None, "c", None]
    assert await ref.get("events") == ["a began", "a ended", "b", "c began", "c ended", "d"]


@everywhere
@on_loop
async def test_calls_of_a_stateless_actor_overlap(pool, index):
    class Meeting(xo.StatelessActor):
        def __init__(self):
            self.barrier = asyncio.Barrier(3)

        async def meet(self):
            return await self.barrier.wait()

    ref = await create(pool, index, Meeting)
    assert sorted(await asyncio.gather(ref.meet(), ref.meet(), ref.meet())) == [0, 1, 2]


@everywhere
@on_loop
async def test_tell_does_not_wait_and_keeps_its_place(pool, index):
    ref = await create(pool, index, Gate)
    await ref.hold.tell("told")
    await ref.note.tell("noted")
    await ref.no_such_method.tell()
    assert await ref.until_entered() == ["told began"]
    await ref.release()
    assert await ref.get("events") == ["told began", "told ended", "noted"]


@everywhere
@on_loop
async def test_tell_delay_gives_a_task_that_tells_later(pool, index):
    ref = await create(pool, index, Counter)
    began = time.monotonic()
    never, soon = ref.add.tell_delay(10, delay=600), ref.add.tell_delay(n=1, delay=0.05)
    assert isinstance(soon, asyncio.Task)
    await soon
    assert time.monotonic() - began > 0.04
    assert await ref.get() == 1
    never.cancel()


@everywhere
@on_loop
async def test_context_sends_messages_to_on_receive(pool, index):
    class Listening(Counter):
        async def __on_receive__(self, message):
            return message, await super().__on_receive__(message)

    ref = await create(pool, index, Listening)
    await get_context().send(ref, ("add", 0, (1,), {}), wait_response=False)
    assert await ref.add(n=2) == (("add", 0, (), {"n": 2}), 3)
    assert await get_context().send(ref, ("add", 0, (4,), {})) == (("add", 0, (4,), {}), 7)


@on_loop
async def test_local_classes_lambdas_and_arrays_travel(pool):
    class Point:
        def __init__(self, x):
            self.x = x

    ref = await create(pool, 1, Counter)
    large = np.arange(300_000.0).reshape(1000, 300).T
    sent = {
        "point": Point(2),
        "double": lambda x: 2 * x,
        "arrays": (large, large[::2], large[0, :3]),
    }
    back = await ref.run(lambda self, value: value, sent)
    assert back["double"](back["point"].x) == 4
    assert type(back["arrays"]) is tuple
    assert all(np.array_equal(*pair) for pair in zip(back["arrays"], sent["arrays"], strict=True))


@pytest.mark.ours
@on_loop
async def test_result_is_what_the_method_returned_though_the_next_call_changes_it(pool):
    def bump(self):
        self.value += 1
        return self.value

    ref = await create(pool, 1, Counter, np.zeros(1 << 18))
    results = await asyncio.gather(*(ref.run(bump) for _ in range(5)))
    assert [np.unique(result).tolist() for result in results] == [[1], [2], [3], [4], [5]]


@everywhere
@on_loop
async def test_error_is_of_its_own_class_and_names_where_it_was_first_raised(pool, index):
    class Mine(KeyError):
        pass

    def fail(self):
        error = Mine("the key")
        error.detail = 7
        raise error

    ref, relay = await create(pool, index, Counter), await create(pool, 2, Counter)
    for call in ref.run(fail), relay.run(lambda self, other: other.run(fail), ref):
        with pytest.raises(Mine) as raised:
            await call
        assert str(raised.value) == f"[address={ref.address}, pid={await ref.pid()}] 'the key'"
        assert (type(raised.value).__name__, raised.value.detail) == ("Mine", 7)
    with pytest.raises(AttributeError, match="no_such_method"):
        await ref.no_such_method()


@pytest.mark.ours
@everywhere
@on_loop
async def test_unusual_errors_keep_their_fields_and_their_traceback(pool, index):
    import traceback

    import towline

    class Picky(Exception):
        def __init__(self, code, *, why):
            super().__init__(f"{code}: {why}")
            self.code = code

    def throw(self, make):
        raise make()

    async def error_of(make):
        with pytest.raises(Exception) as raised:
            await ref.run(throw, make)
        assert "in throw" in "".join(traceback.format_exception(raised.value))
        return raised.value

    ref = await create(pool, index, Counter)
    picky = await error_of(lambda: Picky(3, why="too few"))
    assert isinstance(picky, Picky) and picky.code == 3 and str(picky).endswith("] 3: too few")
    missing = await error_of(lambda: FileNotFoundError(errno.ENOENT, "gone", "a.txt"))
    assert (missing.errno, missing.filename) == (errno.ENOENT, "a.txt")
    assert (
        len((await error_of(lambda: ExceptionGroup("g", [OSError(), KeyError()]))).exceptions) == 2
    )
    assert isinstance(await error_of(lambda: towline.NotFound("mine")), towline.NotFound)
    assert isinstance(await error_of(lambda: towline.PeerLost("mine")), towline.PeerLost)


@on_loop
async def test_reply_that_cannot_be_pickled_fails_only_its_call(pool):
    ref = await create(pool, 1, Counter)
    with pytest.raises(xo.SendMessageFailed):
        await ref.run(lambda self: threading.Lock())
    assert await ref.add(1) == 1


@everywhere
@on_loop
async def test_cancellation_reaches_the_method_which_may_still_answer(pool, index):
    for answer in None, "caught":
        ref = await create(pool, index, Gate)
        call = asyncio.create_task(ref.hold(on_cancel=answer))
        await ref.until_entered()
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() if answer is None else call.result() == answer
        assert await ref.get("events") == ["hold began", "hold cancelled"]


@everywhere
@on_loop
async def test_cancelled_call_that_waits_for_the_lock_never_runs(pool, index):
    ref = await create(pool, index, Gate)
    await ref.hold.tell()
    waiting = asyncio.create_task(ref.note("never"))
    await asyncio.sleep(0)
    await ref.until_entered()
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    await ref.release()
    assert await ref.get("events") == ["hold began", "hold ended"]


@on_loop
async def test_wait_for_times_out_while_the_pool_is_stuck(pool, tmp_path):
    def stick(self, path):
        with open(path) as pipe:
            self.value = pipe.read()

    os.mkfifo(path := tmp_path / "pipe")
    ref = await create(pool, 1, Counter)
    call = asyncio.create_task(ref.run(stick, path))
    with await asyncio.to_thread(open, path, "w") as pipe:
        with pytest.raises(TimeoutError):
            await xo.wait_for(call, 0.01)
        pipe.write("freed")
    assert await xo.wait_for(ref.get()) == "freed"
    await asyncio.wait([call])


@on_loop
async def test_call_finishes_though_its_caller_has_died(pool):
    ref = await create(pool, 1, Gate)
    program = (
        f"import asyncio, xoscar; asyncio.run(xoscar.ActorRef({ref.address!r}, {ref.uid}).hold())"
    )
    caller = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await ref.until_entered()
    caller.kill()
    await caller.wait()
    assert await ref.until_entered() == ["hold began"]
    await ref.release()
    assert await ref.get("events") == ["hold began", "hold ended"]


@pytest.mark.parametrize("local", [False, True])
@on_loop
async def test_batch_is_one_call_of_the_batch_form_or_else_lists_single_calls(pool, local):
    class Batcher(Counter):
        @xo.extensible
        def plain(self, a, b=10):
            return a + b

        @extensible
        async def waits(self, a):
            self.value += a
            return -a

        @xo.extensible
        def both(self, a, b=10):
            return "single"

        @both.batch
        def both(self, args_list, kwargs_list):
            pairs = zip(args_list, kwargs_list, strict=True)
            return [tuple(self.both.bind(*args, **kwargs)) for args, kwargs in pairs]

        @xo.extensible
        async def only_batch(self, a):
            raise NotImplementedError

        @only_batch.batch
        async def many(self, args_list, kwargs_list):
            return [(len(args_list), *args) for args in args_list]

    ref = await xo.actor_ref(await create(pool, 0 if local else 1, Batcher))
    assert await ref.plain.batch(ref.plain.delay(1), ref.plain.delay(2, b=3)) == [11, 5]
    assert await ref.waits.batch(ref.waits.delay(1), ref.waits.delay(2)) == [-1, -2]
    assert await ref.plain.batch() == []
    assert await ref.both(1) == "single"
    assert await ref.both.batch(ref.both.delay(1), ref.both.delay(b=2, a=3)) == [(1, 10), (3, 2)]
    assert await ref.only_batch("x") == (1, "x")
    assert await ref.only_batch.batch(*map(ref.only_batch.delay, "xy")) == [(2, "x"), (2, "y")]
    await ref.waits.batch(ref.waits.delay(10), ref.waits.delay(20), send=False)
    await until(lambda: ref.run(lambda self: self.value == 33))
    if not local:
        with pytest.raises(ValueError):
            await ref.plain.batch(ref.plain.delay(1), ref.both.delay(1))


@everywhere
@on_loop
async def test_each_yield_frees_the_lock_and_resumes_with_the_outcome(pool, index):
    class Stepper(Counter):
        async def steps(self):
            me = self.ref()
            one = yield me.add(1)
            several = yield me.add(1), me.add(1), "as it is"
            try:
                yield me.add("text")
            except TypeError:
                raise xo.Return((one, several, "caught")) from None

        async def silent(self):
            yield self.ref().add(1)

        async def later(self):
            return self.ref().add(1)

        def nested(self):
            return self.steps(), 0

    ref = await create(pool, index, Stepper)
    assert await ref.steps() == (1, (2, 3, "as it is"), "caught")
    assert await ref.silent() is None
    assert await ref.later() == 5
    assert await ref.nested() == ((6, (7, 8, "as it is"), "caught"), 0)


def streamer():
    class Streamer(Counter):
        @xo.generator
        def plain(self, n):
            yield from (12 // i for i in range(n, -1, -1))

        @xo.generator
        async def waits(self, n):
            for i in range(n):
                yield i

        @xo.generator
        async def gives(self, what):
            return await what.waits(3) if isinstance(what, xo.ActorRef) else what

        def open_streams(self):
            return len(self._generators)

    return Streamer


@everywhere
@on_loop
async def test_generator_streams_and_is_freed_at_its_end_or_error(pool, index):
    ref = await create(pool, index, streamer())
    stream = await ref.waits(3)
    assert await ref.open_streams() == 1
    assert [i async for i in stream] == [0, 1, 2]
    assert await ref.open_streams() == 0
    seen = []
    with pytest.raises(ZeroDivisionError):
        async for item in await ref.plain(3):
            seen.append(item)
    assert (seen, await ref.open_streams()) == ([4, 6, 12], 0)
    assert await ref.gives([1, 2]) == [1, 2]


@everywhere
@on_loop
async def test_dropped_stream_frees_its_generator(pool, index):
    ref = await xo.actor_ref(await create(pool, index, streamer()))
    stream = await ref.waits(3)
    assert await anext(stream) == 0
    del stream
    gc.collect()
    await until(lambda: ref.run(lambda self: not self._generators))


@on_loop
async def test_stream_can_be_passed_on_by_another_actor(pool):
    source, relay = await create(pool, 1, streamer()), await create(pool, 2, streamer())
    assert [i async for i in await relay.gives(source)] == [0, 1, 2]


@everywhere
@on_loop
async def test_call_that_is_cancelled_at_once_still_enters_its_method(pool, index):
    ref = await create(pool, index, Gate)
    await ref.get("events")
    call = asyncio.create_task(ref.hold(on_cancel="caught"))
    await asyncio.sleep(0)
    call.cancel()
    assert await call == "caught"


@everywhere
@on_loop
async def test_sys_exit_in_a_method_goes_to_the_caller_and_the_pool_lives(pool, index):
    ref = await create(pool, index, Counter, 5)
    await ref.add(1)
    with pytest.raises(SystemExit):
        await ref.run(lambda self: sys.exit(1))
    assert await ref.get() == 6


@everywhere
@on_loop
async def test_lock_hint_on_one_actor_lets_its_calls_overlap(pool, index):
    ref = await create(pool, index, Gate)
    await ref.run(lambda self: setattr(self, xo.core.NO_LOCK_ATTRIBUTE_HINT, True))
    await ref.hold.tell()
    await ref.until_entered()
    assert await xo.wait_for(ref.get("events"), 30) == ["hold began"]
    await ref.release()


@everywhere
@on_loop
async def test_actor_learns_of_each_stream_that_ends_or_is_destroyed_or_dropped(pool, index):
    class Counting(Counter):
        @xo.generator
        def numbers(self):
            yield 1

        async def __xoscar_destroy_generator__(self, uid):
            self.others[uid] = self._generators.pop(uid, None)

    async def freed(count):
        return await ref.run(lambda self: len(self.others)) == count

    ref = await create(pool, index, Counting)
    assert [n async for n in await ref.numbers()] == [1] and await freed(1)
    stream = await ref.numbers()
    assert (stream._actor_addr, stream._actor_uid) == (ref.address, ref.uid)
    stream._gc_destroy = False
    await stream.destroy()
    assert await freed(2) and stream._actor_ref == ref
    if index:  # On its actor's own loop, the real library would block in the stream's finalizer.
        await ref.numbers()
        gc.collect()
        await until(lambda: freed(3))
