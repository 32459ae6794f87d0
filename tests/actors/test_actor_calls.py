"""Calling actors: order, concurrency, failures, cancellation, cycles and streams."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import io
import os
import pickle
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import uvloop
from cast import Puppet

import towline
from harness import LARGE, MiB, eventually, pattern, same
from towline import actors
from towline.actors import _token
from towline.actors._ref import connection_of


@pytest.fixture
def make(pool, run):
    made = []

    async def make(cls=Puppet, *args, **options):
        made.append(await pool.spawn(cls, args, **options))
        return made[-1]

    async def clear():
        for ref in made:
            if await actors.exists(ref):
                await actors.stop(ref)

    yield make
    run(clear())


@pytest.fixture
def ref(make, run):
    return run(make())


def open_gate(ref):
    return ref.do_now(lambda self: self.gate.set())


async def test_an_actor_keeps_its_state_in_another_process(make, pool):
    ref = await make(Puppet, 10, name="counter")
    assert [await ref.add(), await ref.add(n=5)] == [11, 16]
    assert await ref.pid() != os.getpid()
    assert await ref.do(lambda self: self.ref) == ref == await pool.get("counter")
    assert await pickle.loads(pickle.dumps(ref)).add() == 17
    assert len({ref, await pool.get("counter")}) == 1
    assert await ref.do(lambda _, **kwargs: kwargs, self=1) == {"self": 1}
    with pytest.raises(ValueError, match="named 'counter'"):
        await make(name="counter")
    with pytest.raises(towline.NotFound, match="no actor 'other'"):
        await pool.get("other")


async def test_only_public_methods_can_be_called(ref):
    for method in ref.count, ref.nothing, ref.on_stop:
        with pytest.raises(AttributeError, match="Puppet has no public method"):
            await method()
    with pytest.raises(AttributeError, match="private"):
        _ = ref._secret


async def test_local_classes_work_and_their_hooks_run_in_order(make, ref):
    class Local(actors.Actor):
        def __init__(self, witness):
            self.witness = witness
            self.note(f"init {actors.locate(self.ref)[1]}")

        def note(self, entry):
            return self.witness.do.tell(lambda witness: witness.log.append(entry))

        async def on_start(self):
            await asyncio.sleep(0.01)
            self.note("start")

        def on_stop(self):
            self.note("stop")

    local = await make(Local, ref, name="local")
    local.note.tell("told")
    await actors.stop(local)
    assert await ref.until("stop") == ["init local", "start", "told", "stop"]
    assert not await actors.exists(local)
    for gone in local.note("late"), actors.stop(local):
        with pytest.raises(towline.NotFound, match="no actor 'local'"):
            await gone
    await make(Puppet, name="local")
    assert await local.add() == 1


async def test_an_actor_that_fails_to_start_leaves_nothing(make):
    class Stillborn(actors.Actor):
        def on_start(self):
            raise KeyError("no")

    with pytest.raises(KeyError, match="no"):
        await make(Stillborn, name="again")
    with pytest.raises(TypeError, match="argument"):
        await make(Puppet, 1, 2, name="again")
    assert await (await make(name="again")).add() == 1


async def test_calls_run_one_at_a_time_in_the_order_made(ref):
    async def step(self, n, _):
        self.log.append(n)
        if n % 3:
            await asyncio.sleep(0)
        self.log.append(n)

    calls = [
        (ref.do.tell if n % 4 else ref.do)(step, n, bytes(LARGE if n % 50 == 1 else 1))
        for n in range(200)
    ]
    await asyncio.gather(*reversed(calls))
    assert await ref.do(lambda self: self.log) == [n // 2 for n in range(400)]


async def test_concurrent_methods_and_other_actors_go_on_while_one_is_flooded(make):
    ref, neighbour = await make(process=0), await make(process=0)
    held = ref.hold()
    await ref.until("held")
    queued = ref.add()
    assert await ref.do_now(lambda self: self.count) == 0
    await open_gate(ref)
    assert (await held, await queued) == (None, 1)

    await ref.do(lambda self: self.gate.clear())
    ref.hold.tell()
    flood = [ref.add.tell() for _ in range(4200)]
    assert await neighbour.add() == 1
    assert not flood[-1].done()
    await neighbour.do(lambda _, ref: ref.do_now(lambda self: self.gate.set()), ref)
    assert await ref.add() == 4202


async def test_each_call_has_its_own_context_and_timeouts(ref):
    async def bounded(self):
        self.variable = getattr(self, "variable", None) or contextvars.ContextVar("v", default=0)
        before = self.variable.get()
        self.variable.set(before + 1)
        try:
            async with asyncio.timeout(0.001):
                await asyncio.Future()
        except TimeoutError:
            return before, self.variable.get()

    assert await asyncio.gather(ref.do(bounded), ref.do(bounded)) == [(0, 1), (0, 1)]


async def test_a_returned_array_is_not_changed_by_the_next_call(ref):
    def fill(self, n):
        self.array = getattr(self, "array", np.zeros(8 * MiB, np.uint8))
        self.array[::-4096] = n
        return {"array": self.array}

    for n, result in enumerate(await asyncio.gather(*(ref.do(fill, n) for n in range(4)))):
        assert (result["array"][::-4096] == n).all()
        assert result["array"].flags.writeable


async def test_a_remote_exception_is_itself_and_has_its_traceback(ref):
    class OwnError(Exception):
        pass

    def deep_inside(_):
        raise OwnError("why", 3)

    with pytest.raises(OwnError) as caught:
        await ref.do(deep_inside)
    assert caught.value.args == ("why", 3)
    story = "".join(traceback.format_exception(caught.value))
    assert "in deep_inside" in story
    assert f"pid {await ref.pid()}" in story


@pytest.mark.tls
async def test_what_cannot_be_pickled_or_unpickled_fails_only_that_call(ref):
    """A1."""

    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    class Exhausted:
        def __reduce__(self):
            return next, (iter(()),)

    class PickyError(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def throw(_, make_error):
        raise make_error()

    for arguments, error, reason in [
        ((print, threading.Lock()), TypeError, "cannot pickle.*lock"),
        ((print, Unreadable()), ValueError, "not a number"),
        ((lambda _: threading.Lock(),), TypeError, "cannot pickle.*lock"),
        ((lambda _: Unreadable(),), ValueError, "not a number"),
        ((lambda _: Exhausted(),), RuntimeError, "raised StopIteration"),
        ((lambda _: (n for n in ()),), TypeError, "stream"),
        ((throw, lambda: KeyError(threading.Lock())), towline.RemoteError, "KeyError.*be pickled"),
        ((throw, lambda: PickyError(1, 2)), towline.RemoteError, "1 and 2.*be unpickled"),
        ((throw, lambda: BaseException("bare")), BaseException, "bare"),
        ((throw, StopIteration), towline.RemoteError, "raised StopIteration"),
        ((throw, GeneratorExit), towline.RemoteError, "without an answer"),
        ((throw, asyncio.CancelledError), towline.Cancelled, "its own process"),
    ]:
        count = await ref.add()
        with pytest.raises(error, match=reason):
            await ref.do(*arguments)
        with pytest.raises(error, match=reason):
            await asyncio.gather(ref.do(*arguments))
        assert await ref.add() == count + 1


async def test_a_failure_is_logged_only_if_nobody_looks(ref, caplog):
    def logged():
        errors = [record.exc_info[1] for record in caplog.records if record.exc_info]
        return [str(error).split()[-1] for error in errors if isinstance(error, AttributeError)]

    await ref.add()
    with pytest.raises(AttributeError):
        await ref.awaited()
    await asyncio.gather(ref.gathered(), return_exceptions=True)
    ended = ref.ended()
    await ref.add()
    del ended
    ref.add()
    ref.dropped()
    eventually(lambda: len(logged()) > 1)
    assert logged() == ["'ended'", "'dropped'"]


async def test_a_method_may_give_any_awaitable(ref):
    assert await ref.do(lambda _: asyncio.gather(asyncio.sleep(0, "gathered"))) == ["gathered"]


async def test_a_method_or_a_pool_can_be_passed_to_an_actor(ref, make, pool):
    async def use(_, given):
        async with given:
            return await given.get(actors.locate(ref)[1])

    assert await ref.do(use, pool) == ref
    assert await (await make(process="owner")).do(lambda _, f: f(3), ref.add) == 3
    assert _token.known[pool.address] not in pickle.dumps((pool, ref.add))


async def test_cancelling_the_task_of_a_finished_call_harms_no_other(ref):
    def replace(self):
        if earlier := getattr(self, "task", None):
            earlier.cancel()
        self.task = asyncio.current_task()

    async def replace_and_wait(self):
        replace(self)
        return await asyncio.sleep(0, "whole")

    await ref.do(replace)
    await ref.do(replace)
    assert await ref.do(replace_and_wait) == "whole"
    await ref.do(lambda _: asyncio.current_task().cancel())
    assert await ref.add() == 1


async def test_each_call_has_one_task_of_its_own_whether_or_not_it_suspends(ref):
    def keep(self):
        self.untouched = asyncio.current_task()

    def watch(self):
        self.watched = asyncio.current_task()
        self.watched.add_done_callback(self.log.append)

    async def look(self):
        task = asyncio.current_task()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        await asyncio.gather(self.untouched, self.watched)
        assert self.untouched.done() and self.log == [self.watched]
        assert task is asyncio.current_task() and task in asyncio.all_tasks()
        return len({task, self.untouched, self.watched})

    await ref.do(keep)
    await ref.do(watch)
    assert await ref.do(look) == 3


async def test_a_cancel_in_a_calls_first_step_reaches_what_it_awaits(ref):
    async def cancel_itself(_):
        future = asyncio.get_running_loop().create_future()
        asyncio.current_task().cancel("why")
        try:
            await future
        except asyncio.CancelledError as error:
            return future.cancelled(), error.args, asyncio.current_task().cancelling()

    assert await ref.do(cancel_itself) == (True, ("why",), 1)


@pytest.mark.alone
async def test_a_gather_of_many_calls_leaves_the_loop_its_turns(ref):
    def work(_):
        end = time.perf_counter() + 20e-6
        while time.perf_counter() < end:
            pass

    await ref.do(lambda self: setattr(self, "work", lambda: work(self)))
    calls = [ref.work() for _ in range(3000)]
    done, seen = [], set()
    for call in calls:
        call.add_done_callback(done.append)
    while len(done) < len(calls):
        await asyncio.sleep(0)
        seen.add(len(done))
    assert len(set(done)) == len(calls)
    assert len(seen) > 2


async def test_callbacks_of_a_call_behave_as_those_of_a_future(ref):
    await ref.add()
    held, quick, broken = ref.do_now(Puppet.hold), ref.add(), ref.add()
    variable, seen, failures = contextvars.ContextVar("v"), asyncio.Queue(), []

    def note(call):
        seen.put_nowait((call, variable.get()))

    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, report: failures.append(type(report["exception"])))
    try:
        broken.add_done_callback(lambda _: 1 / 0)
        quick.add_done_callback(note)
        assert quick.remove_done_callback(note) == 1
        for number, call in enumerate([held, quick, quick]):
            variable.set(number)
            call.add_done_callback(note)
        assert [await seen.get(), await seen.get()] == [(quick, 1), (quick, 2)]
        await open_gate(ref)
        assert await seen.get() == (held, 0)
        assert (seen.empty(), failures) == (True, [ZeroDivisionError])
    finally:
        loop.set_exception_handler(None)


@pytest.mark.parametrize("connected", [False, True])
async def test_a_call_is_a_future_also_before_its_connection(ref, connected):
    async def unconnected():
        await ref.add(0)
        if not connected:
            await connection_of(ref).connected().close()
        return ref

    call = (await unconnected()).add()
    assert (await call, call.done(), call.result(), await call) == (1, True, 1, 1)
    call = (await unconnected()).nothing()
    [error] = await asyncio.gather(call, return_exceptions=True)
    assert type(error) is AttributeError and call.exception() is error
    call = (await unconnected()).hold()
    assert call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert call.cancelled()
    task = asyncio.create_task((await unconnected()).hold())
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert await ref.add() == 2


async def test_asking_a_connecting_call_whether_it_is_done_needs_no_loop(ref):
    def call_and_ask():
        call = ref.add()
        return call, call.cancelled()

    await ref.add(0)
    await connection_of(ref).connected().close()
    call, cancelled = await asyncio.to_thread(call_and_ask)
    assert (cancelled, await call, call.done()) == (False, 1, True)


async def test_calls_leave_nothing_behind_however_they_end(ref):
    async def use(way):
        array = np.zeros(LARGE, np.uint8)
        call = ref.do(lambda _, array, way: array[len(array) * way.count("fail")], array, way)
        with contextlib.suppress(IndexError, asyncio.CancelledError):
            if way.startswith("gather"):
                await asyncio.gather(call)
            elif way.startswith("task"):
                task = asyncio.create_task(call)
                if way == "task cancel":
                    task.cancel()
                await task
        return weakref.ref(array), weakref.ref(call)

    await ref.add()
    ways = "drop", "gather", "gather fail", "task", "task fail", "task cancel"
    left = [each for way in ways for each in await use(way)]
    await ref.add()
    await asyncio.to_thread(
        eventually, lambda: gc.collect() >= 0 and not any(r() is not None for r in left)
    )


async def test_a_gather_that_times_out_cancels_its_calls(ref):
    both = asyncio.gather(ref.hold(), ref.add())
    await ref.until("held")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(both, 0.001)
    await ref.until("cancelled")
    held = ref.hold()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(held, 0.001)
    assert held.cancelled()
    assert await ref.add(0) <= 1  # The add may have started between the two cancels.


@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.tls
async def test_giving_up_cancels_the_remote_method_and_the_calls_behind_it(ref, how):
    """A4."""
    running = asyncio.create_task(ref.hold())
    await ref.until("held")
    queued, unawaited = asyncio.create_task(ref.add(100)), asyncio.create_task(ref.add(100))
    unawaited.cancel()
    for task in queued, running:
        if how == "cancel":
            task.cancel()
        with pytest.raises(asyncio.CancelledError if how == "cancel" else TimeoutError):
            await asyncio.wait_for(task, 0.01 if how == "timeout" else None)
    assert await ref.until("cancelled") == ["held", "cancelled"]
    assert await ref.add() == 1


async def test_the_late_reply_of_a_method_that_ignores_a_cancel_goes_to_nobody(ref):
    """A4."""

    async def stubborn(self):
        try:
            await self.hold()
        except asyncio.CancelledError:
            return bytes(LARGE)

    call = asyncio.create_task(ref.do(stubborn))
    await ref.until("held")
    following = ref.add()
    call.cancel()
    assert await following == 1
    await asyncio.wait([call])
    assert call.cancelled()


@pytest.mark.parametrize(
    "way", ["await", "task", "gather", "wait_for", "wait", "nested", "group", "stream", "stop"]
)
async def test_an_actor_that_waits_for_itself_gets_an_error_that_names_the_cycle(make, way):
    """A5."""

    async def call_self(self):
        if way == "group":
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self.ref.add())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if way == "wait":
            [task], _ = await asyncio.wait([asyncio.create_task(self.ref.add())])
            task.result()
        await {
            "nested": lambda: asyncio.wait_for(asyncio.gather(self.ref.add()), 50),
            "await": self.ref.add,
            "task": lambda: asyncio.create_task(self.ref.add()),
            "gather": lambda: asyncio.gather(self.ref.add()),
            "wait_for": lambda: asyncio.wait_for(self.ref.add(), 50),
            "stream": lambda: anext(self.ref.do.stream(lambda _: [1])),
            "stop": lambda: actors.stop(self.ref),
        }[way]()

    ref = await make(name="me")
    with pytest.raises(towline.Error, match=r"cycle.*me\.do\(\) -> me\.(add|do|stop)\(\)"):
        await ref.do(call_self)
    assert await ref.add() == 1


@pytest.mark.tls
async def test_actors_that_call_each_other_get_an_error_that_names_the_cycle(make):
    """A5: in a chain, through a concurrent method, and when both start at once."""
    a, b = await make(name="a", process=0), await make(name="b", process=1)
    with pytest.raises(towline.Error, match=r"a\.do\(\) -> b\.do\(\) -> a\.add\(\)"):
        await a.do(lambda _: b.do(lambda _: a.add()))
    with pytest.raises(towline.Error, match=r"a\.do\(\) -> b\.do_now\(\) -> a\.add\(\)"):
        await a.do(lambda _: b.do_now(lambda _: a.add()))

    async def meet_then_call(self, other):
        self.log.append("in")
        await other.until("in")
        return await other.add()

    both = a.do(meet_then_call, b), b.do(meet_then_call, a)
    outcomes = [str(each) for each in await asyncio.gather(*both, return_exceptions=True)]
    assert any("a.do() -> b.do() -> a.add()" in o or "b.do() -> a.do() -> b" in o for o in outcomes)


async def test_other_callbacks_of_asyncio_do_not_hide_a_cycle(ref):
    """As of Python 3.14.8, gather() adds such a callback to its own future."""

    async def call_self(self):
        call, callback = self.ref.add(), functools.partial(asyncio.gather, [])
        never = asyncio.gather(call, asyncio.Future(), return_exceptions=True)
        never.add_done_callback(callback)
        try:
            await call
        finally:
            never.remove_done_callback(callback)

    with pytest.raises(towline.Error, match="cycle"):
        await asyncio.wait_for(ref.do(call_self), 20)


async def test_calls_that_only_look_like_a_cycle_go_through(ref):
    async def busy(self):
        self.ref.add.tell()
        self.later = asyncio.create_task(self.ref.add())
        seen = await self.ref.do_now(lambda self: self.count)
        await asyncio.sleep(0.2)  # Long enough for two probes.
        return seen

    assert await ref.do(busy) == 0
    assert await ref.do_now(lambda self: asyncio.wait_for(self.later, None)) == 2


@pytest.fixture
def streamer(make, run):
    class Streamer(Puppet):
        def plain(self, count):
            try:
                for number in range(count):
                    self.count = number
                    yield number
                raise KeyError("the end")
            finally:
                self.log.append("closed")

        async def later(self, count):
            for number in self.plain(count):
                await asyncio.sleep(0)
                yield number

    return run(make(Streamer))


@pytest.mark.parametrize("method", ["plain", "later"])
async def test_a_stream_runs_only_as_fast_as_it_is_read(streamer, method):
    seen = []
    with pytest.raises(KeyError, match="the end"):
        async for number in getattr(streamer, method).stream(5):
            seen.append((number, await streamer.add(0)))
    assert seen == [(n, n) for n in range(5)]
    assert [item async for item in streamer.do.stream(lambda _: [None, []])] == [None, []]
    with pytest.raises(TypeError, match="must yield"):
        await anext(streamer.add.stream())


@pytest.mark.parametrize("method", ["plain", "later"])
async def test_a_stream_that_is_dropped_is_closed(streamer, method):
    async for _ in getattr(streamer, method).stream(10**9):
        break
    gc.collect()
    assert await streamer.until("closed") == ["closed"]


async def test_a_stream_is_closed_when_its_reader_dies(streamer, spawn):
    def read_one(parent):
        async def main():
            items = streamer.plain.stream(10**9)
            parent.tell(await anext(items))
            parent.hear()

        asyncio.run(main())

    reader = spawn(read_one)
    assert reader.hear() == 0
    reader.kill()
    assert await streamer.until("closed") == ["closed"]


async def test_refs_work_from_other_threads_and_loops(ref):
    def elsewhere():
        with contextlib.closing(uvloop.new_event_loop()) as loop:
            counts = [loop.run_until_complete(ref.add()) for _ in range(20)]
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            counts += [loop.run_until_complete(ref.add()) for _ in range(20)]
        return counts + [asyncio.run(ref.add()) for _ in range(10)]

    counts = await asyncio.gather(*(asyncio.to_thread(elsewhere) for _ in range(3)))
    assert sorted(n for each in counts for n in each) == list(range(1, 151))


async def test_copy_to_writes_tensors_and_empty_arrays_to_a_file(ref, tmp_path):
    def lend(self):
        return actors.file_ref(open(tmp_path / "to", "wb", buffering=0))

    torch = pytest.importorskip("torch")
    file = await ref.do(lend)
    sources = [torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True), np.empty((0, 2))]
    await actors.copy_to(sources, [file, file], block_size=3)
    assert (tmp_path / "to").read_bytes() == b"\x80\x3f" * 4


async def test_copy_to_fills_buffers_and_files(ref, tmp_path):
    def lend(self):
        self.arrays = [np.zeros(LARGE + 5, np.uint8), bytearray(10)]
        self.file = open(tmp_path / "to", "wb", buffering=0)  # noqa: SIM115
        self.file.write(b"head")
        return [*map(actors.buffer_ref, self.arrays), actors.file_ref(self.file)]

    large, small, file = await ref.do(lend)
    source = io.BytesIO(b"skip" + pattern(LARGE, 1).tobytes())
    source.seek(4)
    sources = [pattern(LARGE), io.BytesIO(b"0123456789"), source, b"tail"]
    await actors.copy_to(sources[:2], [large, small], block_size=3)
    await actors.copy_to(sources[2:], [file, file], block_size=300_000)
    arrays = await ref.do(lambda self: self.file.close() or self.arrays)
    assert same(arrays[0], pattern(LARGE).tobytes() + bytes(5))
    assert arrays[1] == b"0123456789"
    assert (tmp_path / "to").read_bytes() == b"head" + pattern(LARGE, 1).tobytes() + b"tail"

    with pytest.raises(towline.OutOfBounds):
        await actors.copy_to([bytes(11)], [small])
    with pytest.raises(ValueError, match="closed file"):
        await actors.copy_to([b"x"], [file])
    with pytest.raises(ValueError, match="one for each"):
        await actors.copy_to([b"x"], [])
    await small.close()
    await ref.do(lambda self: self.arrays[1].append(0))  # No longer borrowed.
    await actors.stop(ref)
    for ended in small, large:
        with pytest.raises(towline.NotFound, match="ask for a new one"):
            await actors.copy_to([b"x"], [ended])
