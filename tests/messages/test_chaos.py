"""Processes send, receive, read, write, cancel and close at random, and are frozen and killed.

TOWLINE_SOAK=MINUTES repeats the test with new seeds; TOWLINE_SEED gives the first. A seed fixes
each process's random choices, but not how the processes interleave.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import time

import pytest

from harness import EAGER, Child, eventually
from harness.chaos import CHANNEL, LONGEST_FREEZE, stream_of, work
from harness.chaos_regions import RegionWorker

SOAK = 60 * float(os.environ.get("TOWLINE_SOAK", 0))
KINDS = [
    ({}, {}),
    ({}, {"unexpected_limit": "1MiB"}),
    ({}, {"transports": "tcp"}),
    ({"TOWLINE_SINGLE_COPY": "off"}, {}),
]


class Troupe:
    """One live process of each kind."""

    def __init__(self, seed, folder, stack):
        self.seed, self.folder, self.stack, self.rng = seed, folder, stack, random.Random(seed)
        self.numbers, self.children, self.targets = itertools.count(1), {}, {}
        for kind in range(len(KINDS)):
            self.start(kind)

    def start(self, kind):
        number, (env, options) = next(self.numbers), KINDS[kind]
        log = self.folder / str(number)
        child = Child(work, RegionWorker, number, self.seed, log, options, env=env)
        self.stack.callback(child.finish, patient=False)
        self.children[kind], self.targets[kind] = child, child.hear()
        self.announce()

    def replace(self, kind):
        del self.targets[kind]
        self.announce()
        self.children[kind].kill()
        self.start(kind)

    def announce(self):
        for child in self.children.values():
            child.tell([target for targets in self.targets.values() for target in targets])

    def torment(self, seconds):
        rng, end = self.rng, time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(rng.uniform(0, 0.3))
            kind = rng.randrange(len(KINDS))
            if rng.random() < 0.75:
                self.children[kind].freeze()
                # In 0.25 s, cancelled transfers are abandoned, and no peer is lost.
                time.sleep(rng.choice([0.002, 0.05, 0.25, rng.uniform(0, LONGEST_FREEZE)]))
            if rng.random() < 0.25:
                self.replace(kind)
            self.children[kind].thaw()

    def dismiss(self):
        for child in self.children.values():
            child.tell(None)
        for child in self.children.values():
            child.join()


class Ledger:
    """What all the processes logged. A killed one's log only lacks its last lines."""

    def __init__(self, logs):
        self.sizes = {"sent": {}, "withdrawn": {}, "got": {}}
        self.marks = collections.defaultdict(set)
        self.latest = {}  # The last tag received in each lane.
        self.after_break = set()  # Tags whose predecessors a failed receive may have taken.
        for log in logs:
            self.read(log)

    def read(self, log):
        breaks, seen = 0, {}
        for event, *values in (line.split() for line in log.split("\n")[:-1]):
            if event == "broken":
                breaks += 1
            elif event not in self.sizes:
                self.marks[event].add(values[0])
            else:
                tag, size = map(int, values)
                self.sizes[event][tag] = size
                if event == "got":
                    assert tag > self.latest.get(lane(tag), 0), f"{tag:#x} came twice or late"
                    self.latest[lane(tag)] = tag
                    if breaks > seen.get(lane(tag), 0):
                        self.after_break.add(tag)
                    seen[lane(tag)] = breaks

    def check(self):
        sent, withdrawn, got = self.sizes.values()
        assert not withdrawn.keys() & got.keys(), "sends that were cancelled arrived"
        complete = {int(stream) for stream in self.marks["closed"] & self.marks["drained"]}
        for tag, size in sent.items():
            if tag in got:
                assert got[tag] == size, f"{tag:#x} changed its size"
            elif size <= EAGER or not self.may_have_broken(tag):
                assert tag > self.latest.get(lane(tag), 0), f"{tag:#x} was skipped"
                assert stream_of(tag) not in complete, f"{tag:#x} was lost in an orderly close"

    def proves_enough(self):
        return (
            min(map(len, self.sizes.values())) >= 10
            and self.marks["region"] == {"read", "notified", "closed"}
            and self.marks["link"] == {"shm", "tcp"}
        )

    def may_have_broken(self, tag):
        later = [got for got in self.sizes["got"] if got > tag and lane(got) == lane(tag)]
        return bool(later) and min(later) in self.after_break


def lane(tag):
    """Messages of one lane match the same receives, so they must arrive in order."""
    return stream_of(tag), tag & CHANNEL


def play(seed, seconds, folder):
    def read_ledger():
        return Ledger(path.read_text() for path in folder.iterdir())

    def torment_until_enough_has_happened():
        troupe.torment(1)
        return read_ledger().proves_enough()

    folder.mkdir()
    with contextlib.ExitStack() as stack:
        troupe = Troupe(seed, folder, stack)
        troupe.torment(seconds - 1)
        eventually(torment_until_enough_has_happened, 60)
        troupe.dismiss()
    ledger = read_ledger()
    ledger.check()
    print({event: len(sizes) for event, sizes in ledger.sizes.items()}, flush=True)
    shutil.rmtree(folder)


@pytest.mark.timeout(SOAK + 180)
def test_chaos(tmp_path):
    first = int(os.environ.get("TOWLINE_SEED", random.randrange(10**9) if SOAK else 1))
    end = time.monotonic() + SOAK
    for seed in itertools.count(first):
        print(f"TOWLINE_SEED={seed}", end=" ", flush=True)
        play(seed, 15 if SOAK else 6, tmp_path / str(seed))
        if time.monotonic() > end:
            break


@pytest.mark.parametrize(
    ("sender", "receiver", "complaint"),
    [
        ("sent 4 1\nsent 8 1\n", "got 8 1\ngot 4 1\n", "twice or late"),
        ("sent 4 1\n", "got 4 1\ngot 4 1\n", "twice or late"),
        ("sent 4 1\nsent 8 1\n", "got 8 1\n", "skipped"),
        ("sent 4 99999\nsent 8 1\n", "got 8 1\n", "skipped"),
        ("sent 4 1\n", "got 4 2\n", "size"),
        ("withdrawn 4 1\n", "got 4 1\n", "cancelled"),
        ("sent 4 1\nclosed 0\n", "drained 0\n", "orderly"),
    ],
)
def test_ledger_notices(sender, receiver, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Ledger([sender, receiver]).check()
