"""obs_snapshot(). DLSlime reads DLSLIME_OBS once, so each test has a process of its own."""

import pytest

from harness import TRANSPORTS, eventually, only


def counting(spawn, function, *args):
    return spawn(function, *args, env={"DLSLIME_OBS": "1"}).join()


def test_snapshot_begins_with_zeros(spawn):
    def look(_):
        import dlslime

        places = [dlslime.obs_register_nic_for_test(name) for name in ("x", "y", "x")]
        return dlslime.obs_enabled(), places, dlslime.obs_snapshot()

    enabled, places, snapshot = counting(spawn, look)
    assert (enabled, places, snapshot["enabled"]) == (True, [0, 1, 0], True)
    ops = ["read", "write", "write_with_imm", "send", "recv", "imm_recv"]
    assert snapshot["summary"].pop("pending_by_op") == dict.fromkeys(ops, 0)
    both = ["pending_ops", "assign_total", "batch_total", "error_total"]
    both += [f"{kind}_bytes_total" for kind in ("submitted", "completed", "failed")]
    memory = [f"{kind}mr_{what}" for kind in ("", "user_", "sys_") for what in ("count", "bytes")]
    assert snapshot["summary"] == dict.fromkeys(both + memory, 0)
    posts = [f"post_{what}_total" for what in ("batch", "wr", "bytes", "failures")]
    zeros = dict.fromkeys([*both, *posts, "cq_errors_total"], 0)
    assert snapshot["nics"] == [{"nic": name, "nic_bdf": "", **zeros} for name in "xy"]


@pytest.mark.ours  # The real library needs an RDMA device.
def test_reads_writes_failures_and_memory_are_counted(link, spawn):
    def work(_):
        import dlslime
        from dlslime_kit import register

        a, b = dlslime.RDMAEndpoint(), dlslime.RDMAEndpoint()
        register(a, "w", 100), register(b, "w", 50), register(b, "gone", 7)
        a.connect(b.endpoint_info())
        a.read([(0, 0, 0, 0, 10), (0, 1, 0, 10, 5)]).wait()
        a.write([(0, 0, 0, 0, 20)]).wait()
        a.write_with_imm([(0, 0, 0, 0, 1)], 7).wait()
        b.get_pool().unregister_memory_region("gone")
        with pytest.raises(RuntimeError):
            a.write([(0, 1, 0, 0, 3)]).wait()
        before = dlslime.obs_snapshot()
        dlslime.obs_reset_for_test()
        return before, dlslime.obs_snapshot()["summary"]["batch_total"]

    snapshot, after_reset = counting(spawn, work)
    expected = {"assign_total": 5, "batch_total": 4, "error_total": 1, "pending_ops": 0}
    expected |= {"submitted_bytes_total": 39, "completed_bytes_total": 36, "failed_bytes_total": 3}
    assert snapshot["summary"].items() >= {**expected, "mr_count": 2, "mr_bytes": 150}.items()
    [nic] = snapshot["nics"]
    assert nic.items() >= {**expected, "nic": TRANSPORTS[link][0][1], "cq_errors_total": 1}.items()
    completed = {op: counts["completed_bytes"] for op, counts in nic["by_op"].items()}
    assert (completed, after_reset) == ({"read": 15, "write": 20, "write_with_imm": 1}, 0)


@pytest.mark.ours
@only("tcp")
def test_write_to_a_frozen_owner_is_pending(link, spawn, monkeypatch):
    def own(parent):
        import dlslime
        from dlslime_kit import register

        register(endpoint := dlslime.RDMAEndpoint(), "w", 8)
        parent.tell(endpoint.endpoint_info())
        parent.hear()

    def write(parent, info):
        import dlslime
        from dlslime_kit import register

        def pending():
            return dlslime.obs_snapshot()["summary"]["pending_by_op"]["write"]

        register(endpoint := dlslime.RDMAEndpoint(), "w", 8)
        endpoint.connect(info)
        endpoint.read([(0, 0, 0, 0, 8)]).wait()
        parent.tell()
        parent.hear()
        futures = [endpoint.write([(0, 0, 0, 0, 8)]) for _ in range(3)]
        parent.tell(pending())
        eventually(lambda: not pending(), 60)
        return [future.wait() for future in futures]

    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "600")
    owner = spawn(own)
    writer = spawn(write, owner.hear(), env={"DLSLIME_OBS": "1"})
    writer.hear()
    owner.freeze()
    writer.tell()
    assert writer.hear() == 3
    owner.thaw()
    assert writer.join() == [0] * 3
