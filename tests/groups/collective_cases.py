"""Seeded collectives, which every rank draws alike and checks against NumPy."""

import ctypes
import functools
import hashlib
import itertools

import numpy as np

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
OPERATIONS = [
    *(("bool", op) for op in UFUNCS if op != "avg"),
    *itertools.product(INTEGERS, UFUNCS),
    *itertools.product(FLOATS, ["sum", "product", "min", "max", "avg"]),
]
SOME_FLOATS = np.array([-2, -1, 0.5, 1, 2] * 20 + [0, np.nan, np.inf, -np.inf])
ALGORITHMS = [None, None, "ring", "doubling", "halving"]


class Bfloat16(np.ndarray):
    """Bits that say that they are bfloat16, as a tensor's do. NumPy has no such type."""

    dtype = type("bfloat16", (), {"__str__": lambda _: "bfloat16", "itemsize": 2, "hasobject": 0})()


def to_bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return np.where(np.isnan(values), np.uint16(0x7FC0), rounded)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def repeated(period, part):
    """That part, a slice or a count, of `period` over and over."""
    start, stop = (part.start, part.stop) if isinstance(part, slice) else (0, part)
    skipped = start % max(len(period), 1)
    length = skipped + stop - start
    return np.tile(period, -(-length // max(len(period), 1)))[skipped:length]


def keep_freed_memory():
    """Page faults on fresh arrays would take most of the time."""
    trim_threshold, mmap_threshold = -1, -3
    for option in (trim_threshold, mmap_threshold):
        ctypes.CDLL(None).mallopt(option, 32 << 20)


class Case:
    def __init__(self, group, seed, dtype, op, count):
        self.group, self.rank, self.size = group, group.rank, group.size
        self.random = np.random.default_rng(seed)
        self.dtype, self.op, self.count = dtype, op, count
        self.stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        self.root = int(self.random.integers(self.size))
        self.tag = self.choose([0, 0, 0, 2**64 - 1])
        self.in_place = self.choose([False, True])
        self.skew = self.choose([0, 0, 1, 3])
        self.uneven = self.choose([False, True])

    def choose(self, choices):
        return choices[self.random.integers(len(choices))]

    def values(self, count):
        return repeated(self.period(count), count)

    def period(self, count):
        """What `count` values repeat. Floats are such that no order of operations rounds."""
        length = min(count, 1009)
        if self.dtype == "bool":
            values = self.random.random(length) < self.choose([0.1, 0.9])
        elif self.dtype in INTEGERS:
            values = np.frombuffer(self.random.bytes(length * self.stored.itemsize), self.stored)
        else:
            values = SOME_FLOATS[self.random.integers(len(SOME_FLOATS), size=length)]
            values = to_bfloat16(values) if self.dtype == "bfloat16" else values.astype(self.stored)
        return values

    def numbers(self, array):
        return from_bfloat16(array) if self.dtype == "bfloat16" else array

    def operands(self, count, part):
        """This rank's `count` values, and that part of what all ranks' combine to."""
        periods = [self.period(count) for _ in range(self.size)]
        with np.errstate(all="ignore"):
            result = functools.reduce(UFUNCS[self.op], map(self.numbers, periods))
            if self.op == "avg" and self.dtype in FLOATS:
                result = result / self.size
            elif self.op == "avg":
                result = (sum(one.astype(object) for one in periods) // self.size).astype(
                    self.dtype
                )
        if self.dtype in FLOATS:
            result = np.where(np.isnan(result), result.dtype.type(np.nan), result)
        result = to_bfloat16(result) if self.dtype == "bfloat16" else result
        return repeated(periods[self.rank], count), repeated(result, part)

    def buffer(self, values, *, filled=True):
        """A copy, or as much junk, at the case's alignment and between guards."""
        raw = np.empty(values.nbytes + self.skew + 8, np.uint8)
        raw[: self.skew] = raw[-8:] = 0xA5
        raw[self.skew : -8] = values.view(np.uint8) if filled else 0xA5
        self.guards += [raw[: self.skew], raw[-8:]]
        return raw[self.skew : -8].view(self.stored)

    def wrap(self, array):
        return array.view(Bfloat16) if self.dtype == "bfloat16" and array is not None else array

    def call(self, name, *buffers, **options):
        getattr(self.group, name)(*map(self.wrap, buffers), tag=self.tag, **options).wait()

    def shares(self):
        """Counts as they are passed, and the slice of each rank."""
        each = -(-self.count // self.size)
        counts = [each] * self.size
        if self.uneven:
            counts = [self.choose([0, each // 3, each, each + 1, 2 * each]) for _ in counts]
        ends = list(itertools.accumulate(counts))
        return counts if self.uneven else None, list(map(slice, [0, *ends], ends))

    def overlap(self, own):
        """Where a rank's own share lies in place: where it belongs, or at the start."""
        return self.choose([own, own, slice(own.stop - own.start)])

    def check(self, actual, expected):
        same = np.array_equal(actual.view(np.uint8), expected.view(np.uint8)) or np.array_equal(
            self.numbers(actual), self.numbers(expected), equal_nan=self.dtype in FLOATS
        )
        assert same, (self.rank, actual, expected, vars(self))

    def run(self, name):
        self.name, self.guards = name, []
        getattr(self, name)()
        assert all((guard == 0xA5).all() for guard in self.guards), vars(self)

    def allreduce(self):
        own, expected = self.operands(self.count, self.count)
        data = self.buffer(own)
        out = None if self.in_place else self.buffer(data, filled=False)
        self.algorithm = self.choose(ALGORITHMS)
        self.call("allreduce", data, out, op=self.op, algorithm=self.algorithm)
        self.check(data if self.in_place else out, expected)
        if not self.in_place:
            self.check(data, own)

    def reduce(self):
        own, expected = self.operands(self.count, self.count)
        data = self.buffer(own)
        out = None if self.in_place else self.buffer(data)
        self.call("reduce", data, out, op=self.op, root=self.root)
        self.check(data if self.in_place else out, expected if self.rank == self.root else own)
        if not self.in_place:
            self.check(data, own)

    def reduce_scatter(self):
        counts, slices = self.shares()
        own, expected = self.operands(slices[-1].stop, slices[self.rank])
        data = self.buffer(own)
        overlap = self.overlap(slices[self.rank])
        out = data[overlap] if self.in_place else self.buffer(expected, filled=False)
        self.call("reduce_scatter", data, out, op=self.op, counts=counts)
        self.check(out, expected)
        if not self.in_place:
            self.check(data, own)

    def broadcast(self):
        values = self.values(self.count)
        data = self.buffer(values, filled=self.rank == self.root)
        self.call("broadcast", data, root=self.root)
        self.check(data, values)

    def _gathering(self):
        counts, slices = self.shares()
        whole, own = self.values(slices[-1].stop), slices[self.rank]
        out, overlap = self.buffer(whole, filled=False), self.overlap(own)
        data = out[overlap] if self.in_place else self.buffer(whole[own])
        data[:] = whole[own]
        return counts, whole, data, out

    def allgather(self):
        counts, whole, data, out = self._gathering()
        self.call("allgather", data, out, counts=counts)
        self.check(out, whole)

    def gather(self):
        counts, whole, data, out = self._gathering()
        if self.rank != self.root:
            return self.call("gather", data, root=self.root)
        self.call("gather", data, out, root=self.root, counts=counts)
        return self.check(out, whole)

    def scatter(self):
        counts, slices = self.shares()
        whole, own = self.values(slices[-1].stop), slices[self.rank]
        data, out, overlap = None, self.buffer(whole[own], filled=False), self.overlap(own)
        if self.rank == self.root:
            data = self.buffer(whole)
            out = data[overlap] if self.in_place else out
        self.call("scatter", data, out, root=self.root, counts=None if data is None else counts)
        self.check(out, whole[own])

    def all_to_all(self):
        shares = [self.shares() for _ in range(self.size)]
        periods = [self.period(slices[-1].stop) for _, slices in shares]
        parts = [repeated(p, s[self.rank]) for p, (_, s) in zip(periods, shares, strict=True)]
        own = repeated(periods[self.rank], shares[self.rank][1][-1].stop)
        expected, data = np.concatenate(parts), self.buffer(own)
        out = data if self.in_place and not self.uneven else self.buffer(expected, filled=False)
        recv_counts = [len(part) for part in parts] if self.uneven else None
        self.call(
            "all_to_all", data, out, send_counts=shares[self.rank][0], recv_counts=recv_counts
        )
        self.check(out, expected)


REDUCTIONS = ["allreduce", "reduce", "reduce_scatter"]
MOVES = ["broadcast", "allgather", "gather", "scatter", "all_to_all"]
SMALL = [0, 1, 2, 3, 7, 33, 130, 1001]
# Bytes: past the limits of one round on a stage, of a frame, of a desk and of several segments.
LARGE = [9_000, 33_000, 300_000, 1_100_000, 3_300_000]


def check_everything(_, group, seed):
    """Returns how many cases it ran."""
    keep_freed_memory()
    random = np.random.default_rng([seed, group.size])
    cases = []
    for dtype, op in OPERATIONS:
        cases += [(name, dtype, op, random.choice(SMALL)) for name in REDUCTIONS]
    for dtype in ["bool", *INTEGERS, *FLOATS]:
        cases += [(name, dtype, "sum", random.choice(SMALL)) for name in MOVES]
    for size, name in itertools.product(LARGE, ["allreduce", *REDUCTIONS, *MOVES]):
        dtype = random.choice(["int32", "float32", "uint64"])
        op = random.choice(["sum", "max", "avg"])
        cases.append((name, str(dtype), str(op), size // np.dtype(dtype).itemsize + 1))
    for number, (name, dtype, op, count) in enumerate(cases):
        Case(group, [seed, group.size, number], dtype, op, int(count)).run(name)
    return len(cases)


def check_every_layout(_, group):
    """Each collective in place and not, with even shares and not, on a stage and by messages."""
    keep_freed_memory()
    both = [False, True]
    layouts = itertools.product([*REDUCTIONS, *MOVES], [0, 2, 150_001], both, both, [0, 1])
    for number, (name, count, in_place, uneven, tag) in enumerate(layouts):
        case = Case(group, [group.size, number], "int64", "sum", count)
        case.in_place, case.uneven, case.tag = in_place, uneven, tag
        case.run(name)


def digest_of_rounded_sums(_, group):
    """Sums whose bits depend on the order of their terms, by every algorithm."""
    digest = hashlib.sha256()
    for count, algorithm in itertools.product([100, 100_000], ALGORITHMS[1:]):
        inputs = np.random.default_rng(count).standard_normal((group.size, count), np.float32)
        data = inputs[group.rank].copy()
        group.allreduce(data, algorithm=algorithm).wait()
        assert np.abs(data - inputs.sum(axis=0, dtype=np.float64)).max() < 1e-5
        digest.update(data)
    return digest.hexdigest()
