"""NVLinkEndpoint, on host memory. DLSlime's wheel is built without it."""

# ruff: noqa: F811

import contextlib

import dlslime
import numpy as np
import pytest
from dlslime_kit import memory, new_agent, register, through_json, url  # noqa: F401

pytestmark = pytest.mark.ours


@pytest.fixture
def new_endpoint(link, adopt):
    arrays = []  # They outlive the endpoints.
    with contextlib.ExitStack() as stack:

        def new_endpoint(**regions):
            stack.callback((endpoint := dlslime.NVLinkEndpoint()).shutdown)
            for name, content in regions.items():
                arrays.append(array := np.frombuffer(bytearray(content), np.uint8))
                endpoint.register_memory_region(array.ctypes.data, 0, array.nbytes, name)
            return endpoint, *arrays[len(arrays) - len(regions) :]

        yield new_endpoint


def test_transfers_by_name_and_by_handle_have_ended_when_they_return(new_endpoint):
    a, local = new_endpoint(local=b"abcd")
    b, z, _ = new_endpoint(z=b"zzzz", m=b"0123")
    assert a.connect(through_json(b.endpoint_info())) == 0
    assert [a.get_remote_mr_handle(name) for name in "mzq"] == [0, 1, -1]
    read = a.read([("local", "m", 2, 1, 2)])
    assert (bytes(local), read.wait()) == (b"a23d", 0)
    a.write([(a.get_mr_handle("local"), 1, 3, 0, 1)])
    assert bytes(z) == b"zzza"
    assert a.remote_mr_info()["z"]["length"] == 4


def test_one_endpoint_reaches_several_owners_without_connecting(new_endpoint):
    a, local = new_endpoint(local=b"..")
    for name in "xy":
        owner, _ = new_endpoint(kv=name.encode())
        a.register_remote_memory_region(through_json(owner.mr_info()["kv"]), name)
    a.read([("local", "y", 0, 0, 1), ("local", "x", 0, 1, 1)])
    assert bytes(local) == b"yx"


def test_known_name_moves_to_new_memory_and_the_old_handle_stays(new_endpoint):
    a, old, new = new_endpoint(local=b".", other=b".")
    assert a.register_memory_region(new.ctypes.data, 0, 1, "local") == 1
    assert a.register_memory_region(new.ctypes.data, 0, 1) == 1
    assert f"auto_{new.ctypes.data:#x}" in a.mr_info()
    a.connect(new_endpoint(kv=b"12")[0].endpoint_info())
    a.read([("local", "kv", 0, 0, 1), (0, 0, 1, 0, 1)])
    assert (bytes(new), bytes(old)) == (b"1", b"2")


def test_failures_raise_at_the_call(new_endpoint):
    (a, local), (b, _) = new_endpoint(local=b"ab"), new_endpoint(kv=b"12")
    a.connect(b.endpoint_info())
    with pytest.raises(RuntimeError, match="remote memory region 'other' is not registered"):
        a.read([("local", "other", 0, 0, 1)])
    with pytest.raises(RuntimeError, match="out of range"):
        a.read([("local", "kv", 1, 0, 2)])
    assert (b.unregister_memory_region(0), b.unregister_memory_region(0)) == (0, -1)
    with pytest.raises(RuntimeError, match="completion failed"):
        a.read([("local", "kv", 0, 0, 1)])
    assert bytes(local) == b"ab"


def test_lmdeploy_registers_under_integer_keys(new_endpoint):
    _, cache, mine = new_endpoint(cache=b"0123", mine=b"....")
    prefill, decode = new_endpoint()[0], new_endpoint()[0]
    for endpoint, array in (prefill, cache), (decode, mine):
        endpoint.register_memory_region(0, array.ctypes.data, 1, 3)
    decode.connect(through_json(prefill.endpoint_info()))
    decode.read([(0, 0, 1, 0, 2)]).wait()
    assert bytes(mine) == b".23."


def test_agent_keeps_its_own_order_of_offsets_and_its_endpoint_nvlinks(link, new_agent):
    a, b = new_agent("a"), new_agent("b")
    (local, _), _ = register(a, "kv", b"...."), register(b, "kv", b"0123")
    connection = a.connect_to("b", transport="nvlink").wait()
    assert b.connect_to("a", transport="auto").transport == "nvlink"
    a.read("b", [("kv", 0, 3, 1)])
    assert bytes(local) == b"3..."
    connection.endpoint.read([("kv", "kv", 1, 2, 1)])
    assert bytes(local) == b"3.1."
