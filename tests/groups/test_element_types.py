"""Collectives compare the whole type of their elements, and refuse what is more than bytes."""

import importlib.util
import warnings
from pathlib import Path

import numpy as np
import pytest
from threaded import each, form, sums

import towline
from harness import only, outcome

LONG = [(f"field{number}", "u1") for number in range(40)]
# Types of one size, and what an error calls them.
PAIRS = [
    ("M8[s]", "M8[ns]", "datetime64[s]", "datetime64[ns]"),
    ("m8[s]", "i8", "timedelta64[s]", "int64"),
    ("c8", "S8", "complex64", "S8"),
    ("U1", "S4", "U1", "S4"),
    (">f4", ">i4", ">f4", ">i4"),
    ("S1", "u1", "S1", "uint8"),
    ([("a", "i4"), ("b", "f4")], [("b", "i4"), ("a", "f4")], "'a': int32", "'b': int32"),
    ([*LONG, ("z", "i4")], [*LONG, ("z", "f4")], "'field0'", "'field1'"),
]
MOVES = [
    lambda group, dtype: group.broadcast(np.zeros(2, dtype)),
    lambda group, dtype: group.allgather(np.zeros(2, dtype), np.zeros(4, dtype)),
    lambda group, dtype: group.gather(np.zeros(2, dtype), np.zeros(4, dtype)),
    lambda group, dtype: group.scatter(np.zeros(4, dtype), np.zeros(2, dtype)),
    lambda group, dtype: group.all_to_all(np.zeros(2, dtype), np.zeros(2, dtype)),
]


def mismatch(start):
    """The text of the error. A rank that only gives may finish before it hears of it."""
    groups = form(2, timeout=20)
    ops = [start(group) for group in groups]
    failed = [op for op in ops if outcome(op)]
    with pytest.raises(towline.Mismatch) as caught:
        failed[0].wait()
    each(groups, lambda group: group.close())
    return str(caught.value)


@pytest.mark.parametrize("number", range(len(PAIRS)))
def test_ranks_with_two_types_of_one_size_get_a_mismatch_that_names_both(link, number):
    dtypes, names = PAIRS[number][:2], PAIRS[number][2:]
    text = mismatch(lambda group: MOVES[number % len(MOVES)](group, dtypes[group.rank]))
    assert all(name in text for name in names), text


def test_ranks_with_two_labels_get_a_mismatch_that_shows_both(link):
    labels = ["shape (2, 3)", "shape (3, 2)"]
    text = mismatch(lambda group: group.allreduce(np.ones(6), label=labels[group.rank]))
    assert all(f"6 x float64 as {label}" in text for label in labels), text
    text = mismatch(lambda group: group.broadcast(np.ones(6, "c8"), label=labels[group.rank]))
    assert all(f"complex64, {label}" in text for label in labels), text


def test_equal_types_agree_however_they_are_spelled(link):
    groups = form(2)
    aligned = np.dtype([("a", "u1"), ("b", "f4", 2)], align=True)
    spelled = {"names": ["a", "b"], "formats": ["u1", ("f4", 2)], "offsets": [0, 4]}
    for data in [
        [np.ones(3, aligned), np.zeros(3, spelled).view(np.recarray)],
        [np.ones(3, "c8"), memoryview(np.zeros(3, "c8"))],
    ] * 150:
        labels = ["", None]
        towline.gather(
            [group.broadcast(data[group.rank], label=labels[group.rank]) for group in groups]
        ).wait()
        assert (np.asarray(data[1]) == data[0]).all()


@only("shm")
def test_two_types_on_one_rank_and_arrays_that_are_more_than_bytes_are_refused(link):
    class Quantity(np.ndarray):
        def to_value(self, unit):
            return np.asarray(self)

    groups = form(2)
    group, plain = groups[0], np.ones(4)
    for data, out, *_ in PAIRS:
        with pytest.raises(TypeError, match="needs one type"):
            group.allgather(np.zeros(1, data), np.zeros(2, out))
    for odd, words in [
        (np.ma.masked_equal(plain, 1), "MaskedArray also has a mask"),
        (plain.view(Quantity), "Quantity also has a unit"),
        (plain.astype(object), "Python objects"),
    ]:
        for buffers in [(odd,), (odd, plain), (plain, odd)]:
            with pytest.raises((TypeError, ValueError), match=words):
                group.allreduce(*buffers)
    with pytest.raises(TypeError, match="label must be a string"):
        group.allreduce(plain, label=(2, 2))
    with pytest.raises(ValueError, match="null character"):
        group.allreduce(plain, label="a\0b")
    assert sums(groups) == [1, 1]


@only("shm")
@pytest.mark.timeout(360)  # Importing torch is slow on a busy machine.
def test_tensors_are_compared_by_dtype_and_refused_if_they_are_more_than_bytes(link, spawn):
    def check(_):
        import torch

        warnings.simplefilter("ignore")
        dtypes = [torch.float8_e4m3fn, torch.float8_e5m2]
        text = mismatch(lambda group: group.broadcast(torch.empty(4, dtype=dtypes[group.rank])))
        assert "float8_e4m3fn" in text and "float8_e5m2" in text
        [group], ones = form(1), torch.ones(2, 2)
        for odd in [
            ones.cfloat().conj(),
            ones.cfloat()[0, :1].conj().imag,
            torch.quantize_per_tensor(ones, 0.5, 0, torch.qint8),
            ones.to_sparse(),
            ones.to_sparse_csr(),
            ones.to("meta"),
            torch.masked.masked_tensor(ones, ones > 0),
            torch.nested.nested_tensor([ones[0], ones[1]]),
            torch.nested.nested_tensor([ones[0], ones[1]], layout=torch.jagged),
        ]:
            with pytest.raises((TypeError, ValueError)):
                group.broadcast(odd)

    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    spawn(check, env={"PYTHONPATH": str(Path(__file__).parent)}).join()
