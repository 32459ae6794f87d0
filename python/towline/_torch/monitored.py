"""monitored_barrier(), in which rank 0 finds out which ranks are missing."""

import towline

FIRST_TAG = 1 << 32  # torch's own tags have 32 bits.


def barrier(group: towline.Group, number: int, seconds: float | None, limit: float | None) -> None:
    """Rank 0 waits `seconds` for the others, who wait up to `limit` for its answer.

    Each barrier has a tag of its own, so a rank that comes too late cannot disturb the next one.
    """
    tag = FIRST_TAG + number
    missing = bytearray(group.size)
    if group.rank:
        group.send(b"", 0, tag=tag, timeout=limit).wait()
        group.recv(missing, 0, tag=tag, timeout=limit).wait()
    else:
        others = range(1, group.size)
        arrivals = [group.recv(bytearray(), rank, tag=tag, timeout=seconds) for rank in others]
        for rank, arrival in zip(others, arrivals, strict=True):
            try:
                arrival.wait()
            except towline.Timeout:
                missing[rank] = True
        answers = [group.send(missing, rank, tag=tag, timeout=limit) for rank in others]
        for rank, answer in zip(others, answers, strict=True):
            if not missing[rank]:
                answer.wait()
    if ranks := [str(rank) for rank, absent in enumerate(missing) if absent]:
        who = f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)}"
        raise towline.Timeout(f"{who} failed to pass monitoredBarrier within rank 0's timeout")
