"""Living ranks that disagree on who has gone: only the hasty one of three loses the frozen one."""

import numpy as np
import pytest

import towline
from harness import eventually, only, outcome
from harness.checks import short_timeout


@pytest.fixture
def trio(members):
    children = members(3, peer_timeouts=[60, short_timeout(), 60])
    children[0].freeze()
    return children


def shrink(side):
    side.op = side.group.shrink()


def shrink_and_meet(side):
    sent = side.node.stats()["messages_sent"]
    shrink(side)
    eventually(lambda: side.op.done() or side.node.stats()["messages_sent"] > sent)


def add_up(side):
    """The sum has a digit for each old rank."""
    data = np.array([10**side.group.rank])
    try:
        side.op.wait().allreduce(data).wait()
    except towline.PeerLost as error:
        return type(error)
    return int(data[0])


def sums(*children):
    for child in children:
        child.start(add_up)
    return [child.hear() for child in children]


@only("tcp")
@pytest.mark.parametrize("thaws", ["before", "after"])
def test_rank_with_another_list_takes_no_place_among_the_survivors(trio, thaws):
    frozen, hasty, patient = trio

    def thaw():
        frozen.thaw()
        frozen.run(shrink_and_meet)

    patient.run(shrink)  # It reports to the frozen rank, and later to the hasty one.
    for child in (hasty, patient):
        child.run(lambda side: eventually(lambda: side.group.stats()["ranks_gone"], 30))
    if thaws == "before":
        thaw()
    hasty.run(shrink)
    assert sums(hasty, patient) == [110, 110]
    if thaws == "after":
        thaw()
    assert sums(frozen) == [towline.PeerLost]
    assert sums(hasty, patient) == [110, 110]


@only("tcp")
def test_coordinator_that_was_left_out_is_told_so(trio):
    frozen, hasty, patient = trio
    assert patient.run(lambda side: outcome(side.group.recv(bytearray(1)))) is towline.PeerLost
    patient.run(shrink)
    hasty.run(shrink)
    assert sums(hasty, patient) == [110, 110]
    frozen.thaw()
    frozen.run(shrink)
    assert frozen.run(lambda side: outcome(side.op)) is towline.PeerLost
