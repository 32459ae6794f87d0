"""NIXL's names, its back ends and its lists of descriptors."""

import ctypes
import importlib
import logging
import pickle

import nixl
import numpy as np
import pytest
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t
from nixl_kit import new_agent, run

from harness import require_modules

ours = pytest.mark.ours

ERRORS = """NotPosted InvalidParam Backend NotFound Mismatch NotAllowed RepostActive Unknown
NotSupported RemoteDisconnect Cancelled NoTelemetry"""


@pytest.fixture
def agent():
    return new_agent("agent")


def test_names_are_where_engines_look_for_them():
    bindings = importlib.import_module("nixl._bindings")
    for name in [f"nixl{word}Error" for word in ERRORS.split()]:
        assert issubclass(getattr(bindings, name), Exception)
        assert getattr(nixl, name) is getattr(bindings, name)
    assert (nixl.nixl_agent, nixl.nixl_thread_sync_t) == (nixl_agent, nixl_thread_sync_t)
    assert nixl_thread_sync_t.NIXL_THREAD_SYNC_RW.value == bindings.NIXL_THREAD_SYNC_RW
    constants = [nixl.DEFAULT_COMM_PORT, nixl.FILE_SEG, nixl.NIXL_WRITE, nixl.NIXL_ERR_NOT_FOUND]
    assert list(map(int, constants)) == [8888, 4, 1, -4]
    assert importlib.import_module("nixl.logging").get_logger("_x") is logging.getLogger("nixl.x")


def test_configuration_is_checked():
    with pytest.raises(TypeError, match="sync_mode"):
        nixl_agent_config(sync_mode=1)
    with pytest.raises(ValueError, match="name"):
        nixl_agent("")
    config = nixl_agent_config(num_threads=2, sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
    assert nixl_agent("agent", config).get_backend_params("UCX") == {"num_threads": "2"}


def test_back_end_is_made_once_and_is_needed():
    agent, memory = new_agent("agent", backends=["NO_SUCH"]), np.zeros(8, np.uint8)
    descs = agent.get_reg_descs([(memory.ctypes.data, 8, 0, "")], "DRAM")
    assert "UCX" in agent.get_plugin_list()
    assert agent.get_plugin_mem_types("UCX") == ["DRAM_SEG", "VRAM_SEG"]
    assert "ucx_devices" in agent.get_plugin_params("UCX")
    assert (agent.get_backend_mem_types("UCX"), agent.get_plugin_params("NO_SUCH")) == ([], {})
    with pytest.raises(nixl.nixlNotFoundError):
        agent.register_memory(descs)
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.get_agent_metadata()
    agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
    with pytest.raises(nixl.nixlInvalidParamError):
        agent.create_backend("UCX")
    with pytest.raises(KeyError):
        agent.register_memory(descs, backends=["POSIX"])
    with pytest.raises(nixl.nixlBackendError):
        agent.register_memory([(memory.ctypes.data, 8, 0, "")], "VRAM")
    agent.deregister_memory(agent.register_memory(descs, backends=["UCX"]), backends=["UCX"])


def test_storage_needs_a_plugin(agent):
    with pytest.raises(nixl.nixlNotFoundError, match="NIXL_ERR_NOT_FOUND"):
        agent.create_backend("NO_SUCH")
    for memory in "FILE", "OBJ", "BLOCK":
        with pytest.raises(nixl.nixlNotFoundError):
            agent.register_memory([(0, 8, 3, "name")], memory)
    with pytest.raises(nixl.nixlNotSupportedError):
        agent.query_memory([(0, 8, 3, "name")], "UCX", "FILE")


@ours
def test_storage_plugins_and_memory_views_are_missing(agent):
    for name in "POSIX", "GDS", "OBJ":
        with pytest.raises(nixl.nixlNotFoundError, match=f"no plug-in '{name}'"):
            agent.create_backend(name)
    assert not nixl.HAVE_UCX_GPU_DEVICE_API
    with pytest.raises(nixl.nixlBackendError):
        agent.prep_mem_view(agent.get_remote_descs([(8, 8, 0, "owner")], "VRAM"))


@ours
def test_ucx_devices_choose_the_interfaces(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    agent = new_agent("agent", backends=[])
    with pytest.warns(UserWarning), pytest.raises(nixl.nixlBackendError, match="reaches no peer"):
        agent.create_backend("UCX", {"ucx_devices": "absent0, absent1"})
    agent.create_backend("UCX", {"ucx_devices": " lo "})


def test_lists_are_made_from_tuples_and_arrays_and_can_be_changed(agent):
    descs = agent.get_xfer_descs([(1, 2, 3), (np.uint64(2**63 + 4), 5, 6)], "DRAM")
    assert descs == agent.get_xfer_descs(np.array([(1, 2, 3), (2**63 + 4, 5, 6)], np.uint64), "cpu")
    assert descs != agent.get_xfer_descs([descs[0], descs[1]], "VRAM")
    assert agent.get_xfer_descs(descs) is descs
    descs.append((7, 8, 9))
    descs.addDesc((10, 11, 12))
    descs[0] = (0, 1, 2)
    descs.remDesc(2)
    assert [descs[i] for i in range(descs.descCount())] == [
        (0, 1, 2),
        (2**63 + 4, 5, 6),
        (10, 11, 12),
    ]
    assert (descs.index((10, 11, 12)), descs.getType()) == (2, nixl.DRAM_SEG)
    with pytest.raises(nixl.nixlNotFoundError):
        descs.index((7, 8, 9))
    with pytest.raises(IndexError):
        descs.remDesc(3)
    descs.clear()
    assert descs.isEmpty()

    registered = agent.get_reg_descs([(1, 2, 3, "info"), (4, 5, 6, "")], "VRAM")
    assert (registered[0], registered.trim()[1]) == ((1, 2, 3, b"info"), (4, 5, 6))
    assert agent.get_reg_descs(np.array([(1, 2, 3)]), "DRAM")[0] == (1, 2, 3, b"")
    assert agent.get_remote_descs([(1, 2, 3, "owner")], "VRAM")[0] == (1, 2, 3, "owner")
    for one in registered, registered.trim():
        assert agent.deserialize_descs(agent.get_serialized_descs(one)) == one
        assert pickle.loads(pickle.dumps(one)) == one


def test_what_is_no_list_of_descriptors_gives_none_or_raises(agent):
    registered = agent.get_reg_descs([(1, 2, 3, "")], "DRAM")
    assert agent.get_xfer_descs(registered) is None
    assert agent.get_reg_descs(registered.trim()) is None
    assert agent.get_xfer_descs([(1, 2, 3)]) is None
    assert agent.get_reg_descs([(1, 2, 3)], "DRAM") is None
    assert agent.get_xfer_descs(np.zeros((1, 4), np.int64), "DRAM") is None
    with pytest.raises(TypeError):
        agent.register_memory([(1, 2, 3, "")])
    for descs, error in [
        ([(1, 2, 3), (1, 2)], ValueError),
        ([(1, 2, 3), [1, 2, 3]], TypeError),
        ([(1, 2, -1)], RuntimeError),
        ([(1.5, 2, 3)], RuntimeError),
        (np.zeros((1, 3), np.int32), ValueError),
    ]:
        with pytest.raises(error):
            agent.get_xfer_descs(descs, "DRAM")


@ours
def test_deserializing_runs_no_code(agent, tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(pickle.UnpicklingError, match="descriptor lists"):
        agent.deserialize_descs(pickle.dumps(Maker()))
    assert not list(tmp_path.iterdir())


def test_tensors_describe_themselves(agent):
    require_modules("torch")
    import torch

    source, target = torch.arange(12.0).reshape(3, 4), torch.zeros(2, 4)
    registered = agent.register_memory([source, target])
    assert agent.get_reg_descs(target)[0] == (target.data_ptr(), 32, 0, b"")
    assert agent.get_xfer_descs(source.T) is None
    sides = agent.get_xfer_descs(list(target)), agent.get_xfer_descs([source[2], source[0]])
    run(agent, agent.initialize_xfer("READ", *sides, "agent")).release()
    assert torch.equal(target, source[[2, 0]])
    agent.deregister_memory(registered)


def test_raw_memory_helpers():
    utils = importlib.import_module("nixl._utils")
    first, second = utils.malloc_passthru(16), utils.malloc_passthru(16)
    for address in first, second:
        utils.ba_buf(address, 16)
    assert ctypes.string_at(first, 16) == b"\xba" * 16
    utils.verify_transfer(first, second, 16)
    for address in first, second:
        utils.free_passthru(address)


def test_class_below_the_agent_works_with_integer_handles():
    below, memory = nixl.nixlAgent("agent", nixl.nixlAgentConfig(True)), np.arange(2)
    backend = below.createBackend("UCX", {})
    first, second = ((memory.ctypes.data + start, 8, 0) for start in (0, 8))
    registered = nixl.nixlRegDList(nixl.DRAM_SEG, [(memory.ctypes.data, 16, 0, "")])
    assert below.registerMem(registered, [backend]) == nixl.NIXL_SUCCESS
    local = below.prepXferDlist(nixl.nixlXferDList(nixl.DRAM_SEG, [first]))
    remote = below.prepXferDlist("agent", nixl.nixlXferDList(nixl.DRAM_SEG, [second]), [backend])
    handle = below.makeXferReq(nixl.NIXL_READ, local, [0], remote, [0])
    status = below.postXferReq(handle)
    while status == nixl.NIXL_IN_PROG:
        status = below.getXferStatus(handle)
    assert (status, list(memory)) == (nixl.NIXL_SUCCESS, [1, 1])
    below.releaseXferReq(handle)
    below.releasedDlistH(local)
    below.releasedDlistH(remote)
    below.deregisterMem(registered)
