"""Ranks run seeded collectives, time out at random and are killed. The rest shrink and go on.

TOWLINE_SOAK=MINUTES repeats the test with new seeds; TOWLINE_SEED gives the first.
"""

import itertools
import os
import random
import time

import numpy as np
import pytest
from collective_cases import MOVES, REDUCTIONS, Case

import towline

SOAK = 60 * float(os.environ.get("TOWLINE_SOAK", 0))
RANKS, SURVIVORS = 6, 2


class HastyCase(Case):
    def call(self, name, *buffers, **options):
        timeout = random.uniform(0, 0.002) if random.random() < 0.02 else 30
        try:
            super().call(name, *buffers, timeout=timeout, **options)
        except towline.Error:
            self.guards += [array.view(np.uint8) for array in buffers if array is not None]
            for guard in self.guards:
                guard[:] = 0xA5
            raise


def work(parent, group, seed):
    """Returns the number of collectives whose results it has checked."""
    random.seed(seed * RANKS + group.rank)
    first, turn, checked, case = group, np.zeros(1, np.int64), 0, None
    parent.tell()
    while True:
        try:
            turn[0] = checked
            group.allreduce(turn, op="max").wait()
            if group.size == SURVIVORS and turn[0] > 20:
                # If it was split, it may never have reported a death, and so its close would.
                first.close(abort=True).wait()
                return checked
            draw = random.Random(seed + int(turn[0]))
            count = draw.choice([0, 5, 3000, 200_000])
            case = HastyCase(group, [seed, int(turn[0])], "int32", "sum", count)
            case.run(draw.choice([*REDUCTIONS, *MOVES]))
            if draw.random() < 0.1:
                group = group.split(0, -group.rank).wait()
            checked += 1
        except (towline.PeerLost, towline.Timeout) as error:
            assert "within 30 s" not in str(error) and "within 50 s" not in str(error)
            group = group.shrink().wait()
            assert group.size >= SURVIVORS, "ranks that are alive have been parted"
            assert not case or all((guard == 0xA5).all() for guard in case.guards)


@pytest.mark.timeout(120 + SOAK)
@pytest.mark.heavy
def test_survivors_of_timeouts_and_deaths_get_right_results(link, ranks):
    end = time.monotonic() + SOAK / 2  # The two links share the time.
    for seed in itertools.count(int(os.environ.get("TOWLINE_SEED", 0))):
        print("seed", seed)
        rng, children = random.Random(seed), ranks(RANKS, work, seed)
        for child in children:
            child.hear()
        while len(children) > SURVIVORS:
            time.sleep(rng.choice([0, 0.003, 0.03, 0.3]))
            children.pop(rng.randrange(len(children))).finish(patient=False)
        assert max(child.join() for child in children) > 20
        for child in children:
            child.finish()
        if time.monotonic() > end:
            break
