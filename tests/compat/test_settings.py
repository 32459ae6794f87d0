"""What UCX_TLS and UCX_NET_DEVICES become."""

import socket

import pytest

from towline.compat._settings import node_options


@pytest.mark.parametrize(
    ("layers", "transports", "ucx"),
    [
        ("", None, None),
        ("all", None, None),
        ("tcp", ["tcp"], None),
        ("TCP, self", ["tcp"], None),
        ("posix,cma,self", ["shm"], None),
        ("sm,tcp,cuda_copy,cuda_ipc", ["shm", "tcp", "cuda"], None),
        ("ib,rc", ["rdma"], None),
        ("rc_x,ud:aux,tcp,sm", ["shm", "tcp", "rdma"], {"TLS": "rc_x,ud:aux"}),
        ("^sm", ["tcp", "rdma", "cuda"], None),
        ("^posix,sysv,ib", ["tcp", "cuda"], None),
        ("^cma", None, None),
    ],
)
def test_layers_become_transports(monkeypatch, layers, transports, ucx):
    monkeypatch.setenv("UCX_TLS", layers)
    assert node_options() == {"transports": transports, "interfaces": ["lo"], "ucx": ucx}


@pytest.mark.parametrize(
    ("devices", "interfaces"),
    [("all", None), ("net1", ["net1"]), ("lo, net1", ["lo", "net1"]), ("^net1", ["lo", "net0"])],
)
def test_devices_become_interfaces(monkeypatch, devices, interfaces):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "net0"), (3, "net1")])
    monkeypatch.setattr("towline.compat._settings._rdma_ports", list)
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    assert node_options()["interfaces"] == interfaces


def test_given_settings_outrank_the_environment(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "sm")
    options = node_options({"TLS": "tcp", "NET_DEVICES": "all", "RNDV_THRESH": "8k"})
    assert options == {"transports": ["tcp"], "interfaces": None, "ucx": {"RNDV_THRESH": "8k"}}


def test_missing_device_leaves_shared_memory_with_a_warning():
    with pytest.warns(UserWarning, match="absent0:1"):
        options = node_options({"TLS": "all", "NET_DEVICES": "absent0:1"})
    assert options["transports"] == ["shm", "cuda"]


@pytest.mark.parametrize("layers", ["self", "cuda_copy", "pigeon", "^sm,tcp,ib"])
def test_layers_that_reach_no_peer_are_refused(layers):
    with pytest.raises(ValueError, match=r"UCX_TLS=.* reaches no peer"):
        node_options({"TLS": layers})
