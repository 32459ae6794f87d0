"""What every store does."""

import os
import random
import signal
import threading

import numpy as np
import pytest
from store_kit import AWKWARD, DictStore, across_processes, has, kinds

import towline
from harness import MiB, eventually, pattern, within


def test_random_calls_agree_with_a_dict(store):
    rng, model = random.Random(5), {}
    for _ in range(300):
        key, value = rng.choice(["a", "ab", "b", "b/c"]), rng.choice([b"", b"7", b"-12"])
        match rng.randrange(5):
            case 0:
                store.set(key, value)
                model[key] = value
            case 1:
                store.delete(key)
                model.pop(key, None)
            case 2 if model.get(key) != b"":
                model[key] = b"%d" % (int(model.get(key, 0)) - 3)
                assert store.add(key, -3) == int(model[key])
            case 3:
                expected = rng.choice([None, b"", b"7"])
                assert store.compare_set(key, expected, value) is (model.get(key) == expected)
                if model.get(key) == expected:
                    model[key] = value
            case _:
                assert store.keys(key[:1]) == sorted(k for k in model if k[0] == key[0])
        assert (store.get(key) if has(store, key) else None) == model.get(key)


def test_values_are_any_bytes_or_text(store):
    values = [bytes(range(256)), "größe", bytearray(b"\n"), np.arange(6).reshape(2, 3).T]
    for value, stored in zip(
        values, [values[0], "größe".encode(), b"\n", values[3].tobytes()], strict=True
    ):
        store.set("key", value)
        assert store.get("key") == stored


def test_keys_are_only_text(store):
    for key in AWKWARD:
        store.set(key, key)
    assert store.keys() == sorted(AWKWARD, key=str.encode)
    for key in AWKWARD:
        assert store.get(key) == key.encode()
        assert set(store.keys(key)) == {each for each in AWKWARD if each.startswith(key)}
    store.delete("*")
    assert len(store.keys()) == len(AWKWARD) - 1


def test_many_keys_are_set_and_got_at_once(store):
    part = store.prefixed("part/")
    values = {key: key.encode() for key in AWKWARD} | {"empty": b"", "large": bytes(MiB)}
    part.set_many(values)
    asked = ["absent", *values, "a"]
    assert part.get_many(iter(asked)) == [None, *values.values(), b"a"]
    assert store.get("part/größe") == "größe".encode()
    store.set_many({})
    assert store.get_many([]) == []
    store.set_many({"brief": "text", "part/a": np.arange(3)}, ttl=0.05)
    eventually(lambda: store.get_many(["brief", "part/a", "part/A"]) == [None, None, b"A"])


@kinds("memory", "tcp")
def test_batch_past_its_limits_is_refused(store):
    large = dict.fromkeys("abcd", bytes(16 * MiB))
    with pytest.raises(towline.LimitExceeded, match="64 MiB"):
        store.set_many(large | {"e": "!"})
    assert store.keys() == []
    store.set_many({"a": large["a"], "e": "!"})
    with pytest.raises(towline.LimitExceeded, match="64 MiB"):
        store.get_many(["a"] * 4 + ["e"])
    assert store.get_many(["e"] * 65536) == [b"!"] * 65536
    with pytest.raises(towline.LimitExceeded, match="65536"):
        store.get_many(["e"] * 65537)


def test_subclass_gets_batches_from_get_and_set_unless_it_has_its_own():
    class Batching(DictStore):
        def get_many(self, keys):
            return [key.upper() for key in keys[:2]]

    plain = DictStore()
    plain.set_many({"a": "1"})
    assert plain.get_many(["a", "b"]) == [b"1", None]
    assert Batching().prefixed("x").get_many(["a", "b"]) == [b"XA", b"XB"]
    with pytest.raises(ValueError, match="2 values for 3 keys"):
        Batching().prefixed("x").get_many(["a", "b", "c"])


def test_prefixed_store_sees_only_its_part_and_closes_alone(store):
    store.set("job*", "the prefix itself")
    store.set("jobs/x", "another")
    part = store.prefixed("job*")
    part.set("/x", "1")
    part.prefixed("/deep/").add("n", 2)
    assert part.keys() == ["/deep/n", "/x"]
    assert store.get("job*/deep/n") == b"2"
    part.close()
    with pytest.raises(towline.Closed):
        part.get("/x")
    assert store.get("job*/x") == b"1"


def test_key_goes_when_its_ttl_ends_unless_it_was_set_again(store):
    store.set("kept", "1", ttl=0.1)
    store.set("kept", "1")
    store.set("long", "1", ttl=600)
    with within(20, at_least=0.09):
        store.set("brief", "1", ttl=0.1)
        eventually(lambda: not has(store, "brief"))
    assert store.keys() == ["kept", "long"]
    assert store.compare_set("brief", None, "2")


def test_add_keeps_the_ttl(store):
    def added_in_time():
        store.set("n", "1", ttl=0.1)
        return store.add("n", 1) == 2

    eventually(added_in_time)
    eventually(lambda: not has(store, "n"))


def test_get_waits_for_the_key_while_other_calls_go_on(store, pool):
    waiting = [pool.submit(store.get, f"key {n % 4}", timeout=None) for n in range(8)]
    with within(20, at_least=0.1), pytest.raises(towline.NotFound, match=r'"never" within 0\.1 s'):
        store.get("never", timeout=0.1)
    assert not any(call.done() for call in waiting)
    for n in range(4):
        store.set(f"key {n}", str(n))
    assert [int(call.result(20)) for call in waiting] == [0, 1, 2, 3] * 2


def test_close_ends_waiting_and_later_calls(store, pool):
    waiting = pool.submit(store.prefixed("a/").get, "never", timeout=50)
    with pytest.raises(towline.NotFound):
        store.get("never", timeout=0.02)
    store.close()
    store.close()
    assert isinstance(waiting.exception(20), towline.Closed)
    with pytest.raises(towline.Closed):
        store.set("key", "value")


def test_ctrl_c_ends_a_wait_and_the_store_goes_on(store):
    with within(20), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        store.get("late", timeout=50)
    store.set("late", "not the answer to the next call")
    store.set("other", "this is")
    assert store.get("other") == b"this is"


def count_up(parent, url):
    with towline.open_store(url) as store:
        store.get("go", timeout=30)
        tickets = [store.add("tickets", 1) for _ in range(50)]
        for _ in range(25):
            while not store.compare_set("sum", old := store.get("sum"), b"%d" % (int(old) + 1)):
                pass
        return tickets


@across_processes
def test_add_and_compare_set_are_atomic_between_processes(store, url, spawn):
    children = [spawn(count_up, url) for _ in range(3)]
    store.set("sum", "0")
    store.set("go", "")
    assert sorted(n for child in children for n in child.join()) == list(range(1, 151))
    assert store.get("sum") == b"75"


def test_largest_key_and_value_fit_and_larger_ones_are_refused(store):
    key, value = "k" * 1024, pattern(16 * MiB).tobytes()
    store.set(key, value)
    with pytest.raises(towline.LimitExceeded, match="16 MiB"):
        store.set(key, value + b"!")
    with pytest.raises(ValueError, match="at most 1024"):
        store.prefixed("k").set(key, "")
    assert store.compare_set(key, value, value)
    assert store.get(key) == value


@kinds("memory", "file", "tcp", "redis")
def test_add_refuses_what_is_no_number_and_what_overflows(store):
    for value in ["", "one", "1.0", " 1", "+1", "01", "-0", "1\0", str(2**63), str(2**63 - 1)]:
        store.set("n", value)
        with pytest.raises(ValueError, match="add"):
            store.add("n", 1)
        assert store.get("n") == value.encode()
    assert store.add("low", -(2**63)) == -(2**63)


@kinds("memory")
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda s: s.set(b"key", ""), TypeError, "key must be a string"),
        (lambda s: s.set("", ""), ValueError, "empty"),
        (lambda s: s.set("a\0b", ""), ValueError, "null"),
        (lambda s: s.set("key", 5), TypeError, "bytes or a string"),
        (lambda s: s.set("key", "", ttl=0), ValueError, "ttl"),
        (lambda s: s.set("key", "", ttl=float("nan")), ValueError, "ttl"),
        (lambda s: s.get("key", timeout=-1), ValueError, "timeout"),
        (lambda s: s.get("key", timeout="1"), TypeError, "seconds"),
        (lambda s: s.get_many("key"), TypeError, "not one string"),
        (lambda s: s.set_many([("key", "")]), TypeError, "must be a dict"),
        (lambda s: s.set_many({"key": "", "": ""}), ValueError, "empty"),
        (lambda s: s.set_many({"key": "", "next": 5}), TypeError, "bytes or a string"),
        (lambda s: s.set_many({"key": ""}, ttl=0), ValueError, "ttl"),
        (lambda s: s.add("key", 1.5), TypeError, "integer"),
        (lambda s: s.add("key", 2**63), ValueError, "64 bits"),
        (lambda s: s.compare_set("key", None, None), TypeError, "value must be"),
    ],
)
def test_wrong_argument_is_named_and_changes_nothing(store, call, error, text):
    with pytest.raises(error, match=text):
        call(store)
    assert store.keys() == []


def use_after_fork(parent, url):
    store = towline.open_store(url)
    if (child := os.fork()) == 0:
        try:
            store.set("key", "the child's")
        except towline.Closed:
            store.close()
            del store
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    return store.add("n", 1), store.keys()


@across_processes
def test_forked_child_can_neither_use_nor_spoil_its_parents_store(url, spawn):
    assert spawn(use_after_fork, url).join() == (1, ["n"])
