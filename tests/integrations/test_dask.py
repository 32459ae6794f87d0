"""Dask over towline://, on a host that has only loopback.

Importing Dask changes how every exception is pickled, so the tests' own process never does.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import eventually, only, require_modules

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """Dask gives up on its first try to connect after a fifth of this."""
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "300s")
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "60")


def test_comms_keep_dasks_rules(network):
    require_modules("distributed")
    tests = Path(__file__).with_name("dask_comms.py")
    subprocess.run([*network.host().prefix, sys.executable, "-m", "pytest", tests], check=True)


def run_a_cluster(_parent, folder):
    import dask.array as da
    import dask.dataframe as dd
    import distributed
    import pandas as pd

    def transports(dask_worker):
        pools = [*dask_worker.rpc.available.values(), *dask_worker.rpc.occupied.values()]
        comms = [comm for pool in pools for comm in pool]
        return {name for comm in comms for name, _ in comm.extra_info["transports"]}

    def fetched(dask_worker):
        return len(dask_worker.transfer_incoming_log)

    options = {"dashboard_address": None, "host": "127.0.0.1", "local_directory": folder}
    options |= {"n_workers": 2, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(protocol="towline", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert all(address.startswith("towline://") for address in client.nthreads())
        square = np.random.default_rng(0).random((1024, 1024))
        x = da.from_array(square, chunks=256).persist()
        np.testing.assert_array_equal((x + x.T).compute(), square + square.T)
        first, second = client.nthreads()
        moved = client.submit(np.negative, client.scatter(square, [first]), workers=[second])
        np.testing.assert_array_equal(moved.result(), -square)
        assert client.run(fetched)[second] > 0
        del moved

        table = pd.DataFrame({"key": np.arange(200_000) % 101, "value": np.arange(200_000)})
        shuffled = dd.from_pandas(table, npartitions=4).shuffle("key", shuffle_method="p2p")
        parts = client.compute(shuffled.to_delayed(), sync=True)
        assert sum(part.key.nunique() for part in parts) == 101
        pd.testing.assert_frame_equal(pd.concat(parts).sort_index(), table)

        # A task holds the victim in mid-computation, with its share of x.
        [victim, *_] = client.who_has(x).popitem()[1]
        pid = client.run(os.getpid)[victim]
        started, released = distributed.Event(), distributed.Event()
        where = {"workers": [victim], "allow_other_workers": True}
        held = client.submit(lambda: (started.set(), released.wait(), "done")[-1], **where)
        started.wait()
        result = client.compute(x @ x.T)
        os.kill(pid, signal.SIGKILL)
        released.set()
        np.testing.assert_allclose(result.result(), square @ square.T)
        assert held.result() == "done"
        eventually(lambda: victim not in client.nthreads(), 100)
        client.wait_for_workers(2)
        names = set.union(*client.run(transports).values())
        for nanny in list(cluster.workers.values()):  # The cluster would wait only a few seconds.
            cluster.sync(nanny.close, timeout=100)
        return names


@only("shm")
def test_cluster_transposes_shuffles_and_outlives_a_killed_worker(link, spawn, network, tmp_path):
    require_modules("distributed", "pandas", "pyarrow")
    child = spawn(run_a_cluster, str(tmp_path), fresh=True, host=network.host())
    assert child.join() == {link}
