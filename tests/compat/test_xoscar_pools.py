"""xoscar's pools: their options, recovery and allocation strategies."""

import asyncio
import logging
import os
import signal
import sys
import venv

import numpy as np
import pytest
import xoscar as xo
from ports import free_port
from xoscar.backends import allocate_strategy as strategies
from xoscar.backends.indigen.pool import MainActorPool
from xoscar.backends.pool import create_actor_pool
from xoscar.context import get_context
from xoscar.errors import NoIdleSlot
from xoscar_actors import Counter, Gate
from xoscar_kit import (
    addresses,
    create,
    is_running,
    module_environment,
    on_loop,
    shared_pool,
    until,
)

environment = module_environment()
pool = shared_pool(
    2,
    labels=["main", "worker", "worker"],
    envs=[{"WHICH": "first"}, {"WHICH": "second"}],
    modules=["colorsys"],
    logging_conf={"level": "DEBUG"},
    suspend_sigint=True,
    use_uvloop=False,
    enable_internal_addresses=[True, False, True],
    extra_conf={"ucx": {}},
)


@on_loop
async def test_pool_starts_stops_and_joins():
    pool = await xo.create_actor_pool("127.0.0.1", n_process=1)
    async with pool as entered:
        assert entered is pool and isinstance(pool, MainActorPool) and not pool.stopped
        await pool.start()
        await pool.join(0.01)
        host, _, port = pool.external_address.partition(":")
        assert host == "127.0.0.1" and int(port) > 0
        pid = await (await create(pool, 1, Counter)).pid()
        joining = asyncio.create_task(pool.join())
    await joining
    assert pool.stopped and not is_running(pid)
    with pytest.raises(RuntimeError):
        await pool.start()


@pytest.mark.ours
@on_loop
async def test_calls_that_run_when_the_pool_stops_raise_server_closed():
    async with await xo.create_actor_pool("127.0.0.1", 1) as pool:
        refs = [await create(pool, index, Gate) for index in (0, 1)]
        calls = asyncio.gather(*(ref.hold() for ref in refs), return_exceptions=True)
        for ref in refs:
            await ref.until_entered()
    assert [isinstance(error, xo.ServerClosed) for error in await calls] == [True, True]


@on_loop
async def test_sub_pools_die_with_their_main_pool():
    program = """
import asyncio, xoscar
async def main():
    pool = await xoscar.create_actor_pool("127.0.0.1", 1)
    print(*(process.pid for process in pool.sub_processes.values()), flush=True)
    await pool.join()
asyncio.run(main())
"""
    main = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=-1)
    pid = int(await main.stdout.readline())
    assert is_running(pid)
    main.kill()
    await until(lambda: not is_running(pid))
    await main.wait()


@pytest.mark.ours
@on_loop
async def test_sub_pool_has_the_path_of_its_main_pool(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    async with await xo.create_actor_pool("127.0.0.1", 1, modules=["only_here"]) as pool:
        ref = await create(pool, 1, Counter)
        assert await ref.run(lambda self: "only_here" in sys.modules)
        with pytest.raises(ModuleNotFoundError):
            await pool.append_sub_pool(modules=["not_anywhere"])
        assert len(await addresses(pool)) == 2


@pytest.mark.ours
@on_loop
async def test_sub_pool_finds_modules_on_its_pythonpath_and_in_the_working_directory(
    tmp_path, monkeypatch
):
    (given := tmp_path / "given").mkdir()
    (given / "on_the_path.py").touch()
    (given / "xoscar.py").write_text("raise ImportError('this one hides the layer')")
    (tmp_path / "in_this_folder.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    modules = ["xoscar", "on_the_path", "in_this_folder"]
    async with await xo.create_actor_pool("127.0.0.1", 0) as pool:
        await pool.append_sub_pool(env={"PYTHONPATH": str(given)}, modules=modules)
        ref = await create(pool, 1, Counter)
        assert await ref.run(lambda self: sys.modules.keys() >= set(modules))


@on_loop
async def test_keywords_set_each_sub_pool_up(pool):
    def look(self):
        os.kill(os.getpid(), signal.SIGINT)
        return os.environ["WHICH"], "colorsys" in sys.modules, logging.getLogger("xoscar").level

    for index, which in (1, "first"), (2, "second"):
        ref = await create(pool, index, Counter)
        assert await ref.run(look) == (which, True, logging.DEBUG)
        process = pool.sub_processes[ref.address]
        assert isinstance(process, asyncio.subprocess.Process)
        assert (process.pid, process.returncode) == (await ref.pid(), None)


@pytest.mark.parametrize(
    "address, keyword, value",
    [
        ("127.0.0.1", "labels", ["a"]),
        ("127.0.0.1", "envs", [{}, {}]),
        ("127.0.0.1", "ports", [0]),
        ("127.0.0.1:0", "ports", [0, 0]),
        ("127.0.0.1", "external_address_schemes", [None]),
        ("127.0.0.1", "enable_internal_addresses", [True]),
        ("127.0.0.1", "auto_recover", "sometimes"),
    ],
)
@on_loop
async def test_wrong_keyword_is_named(address, keyword, value):
    with pytest.raises(ValueError, match=f"`{keyword}`"):
        await xo.create_actor_pool(address, 1, **{keyword: value})


@pytest.mark.parametrize("port_in_address", [False, True])
@on_loop
async def test_test_scheme_keeps_sub_pools_in_this_process_at_the_given_ports(port_in_address):
    ports = [free_port() for _ in range(3)]
    address = f"test://127.0.0.1:{ports[0]}" if port_in_address else "test://127.0.0.1"
    async with await xo.create_actor_pool(address, 2, ports=ports[port_in_address:]) as pool:
        assert await addresses(pool) == [f"127.0.0.1:{port}" for port in ports]
        ref = await create(pool, 1, Counter)
        assert (ref.address, await ref.pid()) == (f"127.0.0.1:{ports[1]}", os.getpid())
        assert await xo.actor_ref(f"127.0.0.1:{ports[2]}", ref.uid) == ref


@pytest.mark.ours  # The real library needs UCXX for this.
@on_loop
async def test_ucx_scheme_prefixes_addresses():
    port, schemes = free_port(), [None, "ucx"]
    options = {"ports": [port], "external_address_schemes": schemes}
    async with await xo.create_actor_pool("localhost:0", 1, **options) as pool:
        ref = await create(pool, 1, Counter)
        assert pool.external_address.startswith("localhost:")
        assert (ref.address, await ref.add(1)) == (f"ucx://localhost:{port}", 1)
        assert await xo.actor_ref(f"127.0.0.1:{port}", ref.uid) == ref


@on_loop
async def test_pool_without_sub_pools_from_the_backend_and_a_port_that_is_taken():
    async with await create_actor_pool("127.0.0.1", pool_cls=MainActorPool, n_process=0) as pool:
        assert await addresses(pool) == [pool.external_address]
        assert await (await create(pool, 0, Counter)).add(2) == 2
        with pytest.raises(OSError):
            await xo.create_actor_pool(pool.external_address, 0)


@on_loop
async def test_any_pool_gives_the_config(pool):
    everyone = [pool.external_address, *pool.sub_processes]
    for address in everyone:
        config = await xo.get_pool_config(address)
        assert config.get_external_addresses() == everyone
        assert config.get_external_addresses(label="worker") == everyone[1:]
        pools = [config.get_pool_config(index) for index in config.get_process_indexes()]
        assert [(each["label"], each["env"], each["external_address"]) for each in pools] == [
            ("main", None, [everyone[0]]),
            ("worker", {"WHICH": "first"}, [everyone[1]]),
            ("worker", {"WHICH": "second"}, [everyone[2]]),
        ]
        assert set(config.as_dict()["mapping"]) == set(everyone)


@on_loop
async def test_strategies_choose_their_pools(pool):
    async def places(strategy, times=1, address=pool.external_address):
        options = {"address": address, "allocate_strategy": strategy}
        return {(await xo.create_actor(Counter, **options)).address for _ in range(times)}

    class Last(strategies.AllocateStrategy):
        def get_allocated_address(self, config, allocated):
            return config.get_external_addresses()[-1]

    assert xo.allocate_strategy is strategies
    main, first, second = await addresses(pool)
    assert await places(strategies.MainPool()) == {main}
    assert await places(strategies.MainPool(), address=second) == {second}
    assert await places(Last()) == {second}
    assert await places(strategies.ProcessIndex(0)) == {main}
    assert await places(strategies.ProcessIndex(2)) == {second}
    assert await places(strategies.AddressSpecified(first)) == {first}
    assert await places(strategies.RandomLabel("main"), 5) == {main}
    # The chance that one of these misses a pool is below 1e-10.
    assert await places(strategies.RandomLabel("worker"), 40) == {first, second}
    assert await places(strategies.RandomSubPool(), 40) == {first, second}
    assert await places(strategies.Random(), 60) == {main, first, second}


@on_loop
async def test_idle_label_gives_each_pool_to_one_actor_of_a_mark(pool):
    def place(mark):
        strategy = strategies.IdleLabel("worker", mark)
        return xo.create_actor(Counter, address=main, allocate_strategy=strategy)

    main, first, second = await addresses(pool)
    a, b, c = await asyncio.gather(*(place("gpu") for _ in range(3)), return_exceptions=True)
    assert (a.address, b.address) == (first, second) and isinstance(c, NoIdleSlot)
    assert (await place("other")).address == first
    await b.destroy()
    assert (await place("gpu")).address == second


@pytest.mark.parametrize("auto_recover", ["actor", True, "process", False])
@on_loop
async def test_killed_sub_pool_comes_back_as_auto_recover_says(auto_recover):
    events = []
    options = {
        "auto_recover": auto_recover,
        "modules": ["colorsys"],
        "on_process_down": lambda *args: events.append(("down", *args)),
        "on_process_recover": lambda *args: events.append(("back", *args)),
    }
    async with await xo.create_actor_pool("127.0.0.1", 1, **options) as pool:
        main = pool.external_address
        ref, gate = await create(pool, 1, Counter, 5), await create(pool, 1, Gate)
        gone = await create(pool, 1, Counter)
        await gone.destroy()
        pid, process = await ref.pid(), pool.sub_processes[ref.address]
        await ref.add(1)
        held = asyncio.create_task(gate.hold())
        await gate.until_entered()
        await xo.kill_actor(ref)
        with pytest.raises(xo.ServerClosed):
            await held
        assert await process.wait() == process.returncode == -signal.SIGKILL
        await xo.wait_actor_pool_recovered(ref.address, main)
        if not auto_recover:
            await until(lambda: events)
            assert set(events) == {("down", pool, ref.address)}
            with pytest.raises(ConnectionError):
                await ref.get()
            assert await xo.has_actor(xo.create_actor_ref(main, ref.uid)) is False
            return
        assert events == [("down", pool, ref.address), ("back", pool, ref.address)]
        assert await xo.has_actor(gone) is False
        assert await xo.has_actor(ref) == await xo.has_actor(gate) == (auto_recover != "process")
        if auto_recover == "process":
            await create(pool, 1, Counter, 5, uid=ref.uid)
        assert await ref.get() == 5
        assert await ref.pid() == pool.sub_processes[ref.address].pid != pid
        assert await ref.run(lambda self: "colorsys" in sys.modules)


@on_loop
async def test_main_pool_is_neither_killed_nor_waited_for(pool):
    ref = await create(pool, 0, Counter)
    with pytest.raises(ValueError):
        await xo.kill_actor(ref)
    await xo.wait_actor_pool_recovered(ref.address)
    await get_context().wait_actor_pool_recovered(ref.address, main_address=ref.address)
    assert await ref.add(1) == 1


@pytest.mark.parametrize("force", [False, True])
@on_loop
async def test_sub_pool_is_appended_and_removed(force):
    async with await xo.create_actor_pool("127.0.0.1", 0) as pool:
        address = await pool.append_sub_pool(label="late", env={"WHICH": "appended"})
        config = await xo.get_pool_config(address)
        assert config.get_external_addresses("late") == list(pool.sub_processes) == [address]
        ref = await xo.create_actor(Counter, address=address)
        assert await ref.run(lambda self: os.environ["WHICH"]) == "appended"
        process = pool.sub_processes[address]
        await pool.remove_sub_pool(address, force=force)
        assert process.returncode is not None and not is_running(process.pid)
        assert (await addresses(pool), pool.sub_processes) == ([pool.external_address], {})
        with pytest.raises((ConnectionError, xo.ServerClosed)):
            await ref.get()


@pytest.mark.ours
@on_loop
async def test_sub_pool_that_crashes_by_itself_drops_only_actors_that_cannot_be_rebuilt(tmp_path):
    class Once(Counter):
        async def __post_create__(self):
            os.mkdir(self.value)

    async with await xo.create_actor_pool("127.0.0.1", 1) as pool:
        once, ref = await create(pool, 1, Once, tmp_path / "once"), await create(pool, 1, Counter)
        process = pool.sub_processes[ref.address]
        with pytest.raises(xo.ServerClosed):
            await ref.run(lambda self: os._exit(3))
        await xo.wait_actor_pool_recovered(ref.address, pool.external_address)
        assert (process.returncode, await ref.add(1), await xo.has_actor(once)) == (3, 1, False)
        await create(pool, 1, Counter, uid=once.uid)


@pytest.mark.ours
@on_loop
async def test_frozen_sub_pool_fails_its_callers_and_can_be_removed(monkeypatch, caplog):
    monkeypatch.setenv("TOWLINE_TOKEN", "another, so that calls get a new node")
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "6")  # A busy machine pauses a process for less.
    async with await xo.create_actor_pool("127.0.0.1", 1) as pool:
        ref = await create(pool, 1, Counter)
        process = pool.sub_processes[ref.address]
        with pytest.raises(xo.ServerClosed):
            await ref.run(lambda self: signal.raise_signal(signal.SIGSTOP))
        await pool.remove_sub_pool(ref.address, timeout=0.01)
        assert process.returncode == -signal.SIGKILL
    assert "nobody looked" not in caplog.text


@pytest.mark.parametrize("restarts", [False, True])
@on_loop
async def test_program_replaces_how_a_sub_pool_is_recovered(restarts):
    async def recover(address):
        with pytest.raises((ConnectionError, xo.ServerClosed)):
            await ref.get()
        await (original if restarts else pool.remove_sub_pool)(address)
        events.append(await pool.append_sub_pool())

    events = []
    options = {"on_process_recover": lambda _, address: events.append(address)}
    async with await xo.create_actor_pool("127.0.0.1", 0, **options) as pool:
        original, pool.recover_sub_pool = pool.recover_sub_pool, recover
        await pool.append_sub_pool()
        ref = await create(pool, 1, Counter, 5)
        await pool.start_monitor()
        pool.sub_processes[ref.address].kill()
        await until(lambda: len(events) == 2)
        assert events[1] == ref.address
        assert list(pool.sub_processes) == [ref.address] * restarts + events[:1]
        assert not restarts or await ref.get() == 5


@pytest.mark.ours
@on_loop
async def test_errors_say_why_a_sub_pool_died_also_to_other_processes(monkeypatch):
    def wait_long_for_reports(patch):
        for limit in "_EXIT_SECONDS", "_ANSWER_SECONDS":
            patch.setattr(f"towline.actors._deaths.{limit}", 60)

    def die(self):
        print("out of memory", file=sys.stderr)
        os._exit(3)

    async def call_from_here(self, victim):
        wait_long_for_reports(pytest.MonkeyPatch())
        await victim.run(die)

    wait_long_for_reports(monkeypatch)
    async with await xo.create_actor_pool("127.0.0.1", 2, auto_recover=False) as pool:
        caller, victim = await create(pool, 1, Counter), await create(pool, 2, Counter)
        await victim.get()
        with pytest.raises(xo.ServerClosed, match=r"(?s)exited with status 3.*out of memory"):
            await caller.run(call_from_here, victim)
        await xo.wait_actor_pool_recovered(victim.address, pool.external_address)
        with pytest.raises((ConnectionError, xo.ServerClosed), match="out of memory"):
            await victim.get()  # This process may not have seen its connection end yet.
        with pytest.raises(ConnectionRefusedError, match="out of memory"):
            await victim.get()
        await pool.recover_sub_pool(victim.address)
        assert await (await create(pool, 2, Counter)).add(1) == 1


@on_loop
async def test_sub_pool_runs_the_python_that_it_is_given(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "parent.pth").write_text("\n".join(sys.path))
    async with await xo.create_actor_pool("127.0.0.1", 0) as pool:
        address = await pool.append_sub_pool(start_python=str(tmp_path / "bin/python"))
        ref = await xo.create_actor(Counter, address=address)
        assert await ref.run(lambda self: sys.prefix) == str(tmp_path)
        with pytest.raises(OSError):
            await pool.append_sub_pool(start_python=str(tmp_path / "none"))


@pytest.mark.parametrize("by", ["keyword", "environment"])
@on_loop
async def test_sub_pools_run_the_loop_that_is_asked_for_also_after_a_restart(monkeypatch, by):
    def loop_of(ref):
        return ref.run(lambda self: type(asyncio.get_running_loop()).__module__.partition(".")[0])

    monkeypatch.setenv("XOSCAR_USE_UVLOOP", "0" if by == "keyword" else " True\r")
    options = {"use_uvloop": True} if by == "keyword" else {}
    async with await xo.create_actor_pool("127.0.0.1", 0, **options) as pool:
        await pool.append_sub_pool()
        ref = await create(pool, 1, Counter)
        assert await loop_of(ref) == "uvloop"
        if by == "environment":
            await pool.append_sub_pool(use_uvloop=False)
            assert await loop_of(await create(pool, 2, Counter)) == "asyncio"
            return
        with pytest.raises(xo.ServerClosed):
            await ref.run(lambda self: os._exit(1))
        await xo.wait_actor_pool_recovered(ref.address, pool.external_address)
        assert await loop_of(ref) == "uvloop"


@on_loop
async def test_ipv6_address_keeps_its_spelling():
    host, port = "::1", free_port()
    async with await xo.create_actor_pool(f"{host}:{port}", 1) as pool:
        assert pool.external_address == f"{host}:{port}"
        made = await create(pool, 1, Counter)
        ref = await xo.actor_ref(f"::1:{port}", made.uid)
        assert ref.address == "::1:" + made.address.rpartition(":")[2] and await ref.add(1) == 1


@on_loop
async def test_only_callers_with_the_auth_key_get_in(monkeypatch):
    program = """
import asyncio, sys, numpy, xoscar as xo
async def main():
    try:
        ref = await xo.actor_ref(sys.argv[1], "safe")
    except xo.ServerClosed:
        return print("refused")
    await xo.copy_to([numpy.full(2, 7)], [await ref.get("buffer")])
    print(*await ref.get())
asyncio.run(main())
"""

    async def call(key):
        environment = {**os.environ, "XOSCAR_AUTH_KEY": key}
        command = sys.executable, "-c", program, pool.external_address
        caller = await asyncio.create_subprocess_exec(*command, stdout=-1, env=environment)
        return (await caller.communicate())[0].decode().strip()

    def reserve(self):
        self.value = np.zeros(2, int)
        self.buffer = xo.buffer_ref(self.address, self.value)

    monkeypatch.setenv("XOSCAR_AUTH_KEY", "the key")
    async with await xo.create_actor_pool("127.0.0.1", 1) as pool:
        await (await create(pool, 1, Counter, uid="safe")).run(reserve)
        answers = await asyncio.gather(*map(call, ["the key", "another", ""]))
        assert answers == ["7 7", "refused", "refused"]
