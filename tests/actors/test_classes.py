"""Which class an object has when it arrives. Each test is a program, since `__main__` matters."""

import subprocess
import sys

import pytest

CLASSES = """
import abc, asyncio, dataclasses, enum, subprocess, sys, threading, typing, towline
from towline import actors

SCALE = 1
LOCK = threading.Lock()
T = typing.TypeVar("T")

class Colour(enum.Enum):
    RED = 1

class Access(enum.Flag):
    READ = 1
    WRITE = 2

@dataclasses.dataclass(frozen=True, slots=True)
class Job:
    colour: Colour

class Pair(typing.NamedTuple):
    left: int

class Refused(Exception):
    pass

class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...

class Square(Shape, typing.Generic[T]):
    made = 0

    class Corner:
        pass

    def area(self):
        return SCALE

class Guarded:
    def lock(self):
        return LOCK
"""

EXCHANGE = """
with towline.Node(token="classes") as node:
    if sys.argv[1] == "send":
        SCALE, Square.made = 7, 7
        peer = node.connect(sys.argv[2]).wait()
        equal = [Colour.RED, Access.READ | Access.WRITE, Job(Colour.RED), Pair(1), Square]
        others = [Refused(), Square(), Square.Corner(), Guarded(), Square().area]
        peer.send_object((equal, others)).wait()
        peer.close().wait()
    else:
        Square.made, area = 3, Square.area
        with subprocess.Popen([sys.executable, sys.argv[1], "send", node.listen().address]):
            equal, others = node.accept(timeout=60).wait().recv_object(timeout=60).wait()
        assert equal == [Colour.RED, Access(3), Job(Colour.RED), Pair(1), Square]
        assert [*map(type, [equal[3], *others[:4]])] == [
            Pair, Refused, Square, Square.Corner, Guarded
        ]
        SCALE = 2
        assert (Square.made, Square.area, others[1].area(), others[4]()) == (3, area, 2, 2)
"""


def run(script, text, *args):
    script.write_text(text)
    command = [sys.executable, script, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("sender", ["same.py", "other.py"])
def test_objects_arrive_in_the_receivers_own_untouched_classes(link, tmp_path, sender):
    commented = CLASSES.replace("    RED = 1", "    RED = 1  # The only one.")
    (tmp_path / "other.py").write_text(commented + EXCHANGE)
    run(tmp_path / "same.py", CLASSES + EXCHANGE, tmp_path / sender)


UNRESOLVED = """
import towline

class Batch:
    tensor: OnlyForTypeCheckers

with towline.Node() as here, towline.Node() as there:
    sent = here.connect(there.listen().address).wait().send_object(Batch())
    assert type(there.accept().wait().recv_object().wait()) is Batch
    sent.wait()
"""


def test_class_travels_although_an_annotation_does_not_resolve(tmp_path):
    # From Python 3.14, annotations are evaluated lazily without the import.
    future = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    run(tmp_path / "main.py", future + UNRESOLVED)


NAMESAKE = """
import enum, subprocess, sys, warnings, towline

class Command(enum.Enum):
    {members}

with towline.Node(token="classes") as node:
    if sys.argv[1] == "send":
        peer = node.connect(sys.argv[2]).wait()
        peer.send_object(Command.STOP).wait()
        peer.close().wait()
    else:
        with subprocess.Popen([sys.executable, sys.argv[1], "send", node.listen().address]):
            with warnings.catch_warnings(record=True) as heard:
                command = node.accept(timeout=60).wait().recv_object(timeout=60).wait()
        assert command.name == "STOP" and type(command) is not Command
        assert "Command of another process differs" in str(heard[0].message)
"""


def test_another_class_of_the_same_name_arrives_by_value_with_a_warning(tmp_path):
    (tmp_path / "sender.py").write_text(NAMESAKE.format(members="STOP, GO = 1, 2"))
    run(tmp_path / "main.py", NAMESAKE.format(members="GO, STOP = 1, 2"), tmp_path / "sender.py")


POOL = """
CALLS = 0

class Keeper(actors.Actor):
    served, limit = 0, 1

    def count(self):
        global CALLS
        CALLS += 1
        Keeper.served += 1
        return CALLS, Keeper.served, Keeper.limit, SCALE

    def look(self, job, square):
        return job == Job(Colour.RED), square.area(), square

    def refuse(self):
        Keeper.lock = threading.Lock()
        raise Refused(Keeper())

async def guest():
    global SCALE
    SCALE = 9
    pool = await actors.connect(sys.argv[1])
    assert (await (await pool.get("first")).look(Job(Colour.RED), Square()))[0]
    assert await (await pool.spawn(Keeper)).count() == (1, 1, 1, 9)

async def owner():
    global SCALE, CALLS, Square
    async with await actors.start_pool() as pool:
        first = await pool.spawn(Keeper, name="first")
        assert await first.count() == (1, 1, 1, 1)
        await pool.spawn(Keeper)
        assert await first.count() == (2, 2, 1, 1)

        # The owner's changes reach the copy, but for those to what the actor has changed.
        SCALE, CALLS, Keeper.served, Keeper.limit = 5, 50, 50, 2
        assert await (await pool.spawn(Keeper)).count() == (3, 3, 2, 5)
        SCALE, area = 6, Square.area
        same, scale, square = await first.look(Job(Colour.RED), Square())
        assert (same, scale, type(square), Square.area) == (True, 6, Square, area)

        child = await asyncio.create_subprocess_exec(sys.executable, __file__, pool.address)
        assert await child.wait() == 0
        assert (await first.count())[:3] == (4, 4, 2)

        class Square:
            def area(self):
                return "defined anew"

        assert (await first.look(None, Square()))[1] == "defined anew"
        [error] = await asyncio.gather(first.refuse(), return_exceptions=True)
        assert (type(error), type(error.args[0])) == (Refused, Keeper)
        assert not hasattr(Keeper, "lock")

asyncio.run(guest() if sys.argv[1:] else owner())
"""


def test_a_pools_copy_of_a_class_keeps_its_state_and_follows_the_original(link, tmp_path):
    run(tmp_path / "main.py", CLASSES + POOL)


XOSCAR = """
from towline.compat import xoscar as xo

class Echo(xo.Actor):
    def echo(self, value):
        return value

async def main():
    global SCALE
    async with await xo.create_actor_pool("127.0.0.1", n_process=1) as pool:
        place = dict(address=pool.external_address)
        strategy = xo.allocate_strategy.RandomSubPool()
        ref = await xo.create_actor(Echo, allocate_strategy=strategy, **place)
        square = await ref.echo(Square())
        SCALE = 2
        assert (type(square), square.area()) == (Square, 2)

asyncio.run(main())
"""


def test_a_result_of_xoscar_leaves_its_class_untouched(link, tmp_path):
    run(tmp_path / "main.py", CLASSES + XOSCAR)
