"""An average is right wherever it fits its type, though the sum may not."""

from fractions import Fraction

import numpy as np
import pytest
from collective_cases import FLOATS, INTEGERS, Bfloat16, from_bfloat16, to_bfloat16
from threaded import each, form

from harness import MiB

SIZE = 5
PERIOD = 11


def extremes(dtype):
    """A row for each rank. The sums of floats overflow or are denormal, and round little."""
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        rows = np.random.default_rng(1).integers(low, high, (SIZE, PERIOD), dtype, endpoint=True)
        rows[:, 0], rows[:, 1], rows[:, 2] = low, high, [high, high, high, high, high - 1]
        return rows
    info = np.finfo("float32" if dtype == "bfloat16" else dtype)
    high, tiny = float(info.max), float(info.smallest_subnormal)
    if dtype == "bfloat16":
        high, tiny = 255 * 2.0**120, 2.0**-133
    top = 2.0 ** (info.maxexp - 1)
    columns = [
        *([value] * SIZE for value in (high, -high, top, tiny, -3 * tiny, 1.5)),
        [top, top, -top, -top, top / 4 * 5],
        [-top, -top, -top, -top, -top / 8 * 3],
        [5 * tiny, 0, 0, 0, 0],
        [tiny, 2 * tiny, 3 * tiny, 4 * tiny, 5 * tiny],
        [1, 2, 3, 4, 10],
    ]
    return np.array(columns, info.dtype).T.copy()


def averages(rows):
    sums = [sum(map(Fraction, column)) for column in rows.T.tolist()]
    whole = rows.dtype.kind != "f"
    return np.array([one // SIZE if whole else float(one / SIZE) for one in sums], rows.dtype)


def check(groups, dtype, rows, count, calls):
    expected = np.resize(averages(rows), count)
    edges = [0, 1, 1, count // 5, count - 2, count]
    for name, options in calls:
        data = [np.tile(row, count // PERIOD + 1)[:count] for row in rows]
        data = [to_bfloat16(one).view(Bfloat16) for one in data] if dtype == "bfloat16" else data
        parts = [slice(None)] * SIZE
        if name == "reduce_scatter":
            parts = list(map(slice, edges, edges[1:]))
            options = {**options, "counts": np.diff(edges).tolist()}
        outs = [one[part] for one, part in zip(data, parts, strict=True)]

        def start(group, name=name, data=data, outs=outs, options=options):
            return getattr(group, name)(data[group.rank], outs[group.rank], op="avg", **options)

        each(groups, start)
        for rank in [options["root"]] if name == "reduce" else range(SIZE):
            got, wanted = np.asarray(outs[rank]), expected[parts[rank]]
            got = from_bfloat16(got) if dtype == "bfloat16" else got
            wrong = got != wanted
            if dtype == "float64":  # Only its sums of the largest value are rounded.
                wrong &= (abs(wanted) < 1e308) | (got != np.nextafter(wanted, 0))
            assert not wrong.any(), (name, options, got[wrong][:3], wanted[wrong][:3])


AUTOMATIC = [("allreduce", {}), ("reduce", {"root": 3}), ("reduce_scatter", {})]
NAMED = [("allreduce", {"algorithm": name}) for name in ("ring", "doubling", "halving")]


@pytest.fixture
def groups(link):
    groups = form(SIZE, timeout=60)
    yield groups
    each(groups, lambda group: group.close())


def test_average_of_extreme_values_is_right_in_every_type_and_algorithm(groups):
    for dtype in INTEGERS + FLOATS:
        for count in (PERIOD, 3001):
            check(groups, dtype, extremes(dtype), count, AUTOMATIC + NAMED)


def test_denormals_keep_their_average_where_no_rank_has_a_large_value(groups):
    for dtype in ("float32", "float64"):
        rows = extremes(dtype)
        check(groups, dtype, np.where(abs(rows) > 100, 0, rows), 3001, AUTOMATIC + NAMED)


def test_average_that_takes_several_rounds_is_right(groups):
    check(groups, "float64", extremes("float64"), MiB // 4 + 7, AUTOMATIC)


def test_large_values_on_some_ranks_alone_are_noticed_by_all(groups):
    data = np.ones((SIZE, 3001), np.float32)
    data[3:, -1], data[0, :3], data[1, 2] = 1.25 * 2.0**127, [np.inf, np.nan, np.inf], -np.inf
    each(groups, lambda group: group.allreduce(data[group.rank], op="avg"))
    for result in data:
        np.testing.assert_array_equal(result, [np.inf, np.nan, np.nan, *[1] * 2997, 2.0**126])
