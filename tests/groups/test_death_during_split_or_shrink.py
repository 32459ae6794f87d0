"""A rank dies when only some of the others know the outcome of a split or a shrink."""

import pytest

import towline
from harness import eventually, outcome


def split(side):
    side.op = side.group.split(0, tag=1)


def shrink(side):
    side.op = side.group.shrink()


def is_forming(side):
    return any(op["kind"] == "forming" for op in side.node.stats()["pending"])


def go_on(side):
    """Takes each new group in place of the last, until one works. Gives its size."""
    while True:
        try:
            old, side.group = side.group, side.op.wait()
            old.close().wait()
            side.group.barrier().wait()
            return side.group.size
        except towline.PeerLost:
            shrink(side)


def sizes(*children):
    for child in children:
        child.start(go_on)
    return [child.hear() for child in children]


def test_split_that_fails_on_one_rank_fails_on_all(members):
    *living, victim = members(4)
    victim.run(split)  # It sends its own color, and never passes on those of others.
    victim.freeze()
    for child in living:
        child.run(split)
    eventually(lambda: any(child.run(is_forming) for child in living))
    assert not all(child.run(is_forming) for child in living)
    victim.kill()
    assert [child.run(lambda side: outcome(side.op)) for child in living] == [towline.PeerLost] * 3
    assert sizes(*living) == [3, 3, 3]


def test_ranks_agree_on_a_split_when_the_one_that_missed_it_dies_too(members):
    first, second, third, victim = members(4)
    victim.run(split)
    victim.freeze()
    for child in (first, second, third):
        child.run(split)
    eventually(lambda: first.run(is_forming) and third.run(is_forming))
    first.freeze()
    victim.kill()
    assert second.run(lambda side: outcome(side.op)) is towline.PeerLost
    eventually(lambda: not third.run(is_forming))  # It could hear from the second; the first not.
    second.kill()
    first.thaw()
    assert sizes(first, third) == [2, 2]


@pytest.fixture
def early_and_late(members):
    """Two ranks in a shrink whose coordinator has died. The second has not read its list."""
    coordinator, early, late = members(3)
    late.run(shrink)
    late.freeze()
    early.run(shrink)
    coordinator.run(shrink)
    eventually(lambda: early.run(is_forming))
    coordinator.kill()
    eventually(lambda: not early.run(is_forming))
    assert not early.run(lambda side: side.op.done())
    return early, late


def test_shrink_waits_until_every_survivor_has_the_list(early_and_late):
    early, late = early_and_late
    late.thaw()
    assert sizes(early, late) == [2, 2]


def test_shrink_goes_on_without_a_survivor_that_dies_as_well(early_and_late):
    early, late = early_and_late
    late.kill()
    assert sizes(early) == [1]


def test_rank_that_cancels_its_wait_holds_up_no_other(early_and_late):
    early, late = early_and_late
    early.run(lambda side: side.op.cancel())
    assert early.run(lambda side: outcome(side.op)) is towline.Cancelled
    late.thaw()
    assert sizes(late) == [1]


def test_closing_the_old_group_ends_the_wait(early_and_late):
    early, late = early_and_late
    early.run(lambda side: setattr(side, "closing", side.group.close()))
    assert early.run(lambda side: outcome(side.op)) is towline.Closed
    late.kill()
