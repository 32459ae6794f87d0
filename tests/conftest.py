"""Fixtures. A test that uses `link`, itself or through another fixture, runs over both links.

link        "shm" or "tcp". Every Node() of the test and of its children uses it.
            harness.every_path adds "ring", shared memory without copies across processes. GPU
            buffers also have "ipc": shared memory with CUDA IPC.
            "tls" is "tcp" with TOWLINE_ENCRYPT, and the fixture's value is "tcp". Those cases run
            for tests that are marked `tls`; under --tls, they run for all, and no others do.
            "rdma" is verbs. Those cases run under --rdma, which tests/rdma/run.sh gives in its
            guest, and no others do. It leaves out tests that are marked `heavy` or `alone`.
spawn       spawn(function, *args) runs function(parent, *args) in a process: see harness.Child.
remote      remote(target=None, **options) is a node in a process: see harness.Remote.
new_node    new_node(**options) is a node of this process, closed after the test.
node        One such node, on `link`.
connected   connected(**options) gives (peer, other): `other` is a Remote that `node` has accepted.
pair        Two peers, the ends of one connection between two nodes of this process.
patient     Makes the default peer_timeout outlast the test, so that what ends did not wait for it.
impatient   impatient(start) gives start(node, peer, other), where `node` has a short peer_timeout.
network     Makes hosts out of network namespaces: see harness.Network.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import tempfile

import pytest

import towline

pytest.register_assert_rewrite("harness")

from harness import TRANSPORTS, Child, Network, Remote, checks, verbs  # noqa: E402
from harness.process import start_fork_server  # noqa: E402

# A shell's background jobs ignore Ctrl-C, and nohup's a hang-up. The tests' children must not.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

DEADLINE = 120  # Seconds, unless the test has a `timeout` mark.
FAILED = pytest.StashKey()
STDERR = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--rdma", action="store_true", help="run only the cases that need Soft-RoCE")
    parser.addoption(
        "--tls", action="store_true", help="run all the encrypted cases, and no others"
    )


def pytest_configure(config):
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())
    # The tests and their children share a token file, which is not the user's.
    folder = tempfile.TemporaryDirectory(prefix="towline-config-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name
    os.environ.pop("TOWLINE_TOKEN", None)
    os.environ.pop("TOWLINE_ALLOW_ANYONE", None)
    os.environ.pop("TOWLINE_ENCRYPT", None)
    # With it, print() writes a line in parts, and those of processes that share a file mingle.
    os.environ.pop("PYTHONUNBUFFERED", None)
    os.environ["TOWLINE_INTERFACES"] = "lo"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads spin, on cores that tests need.
    if config.getoption("rdma"):
        os.environ.update({**verbs.ENVIRONMENT, **os.environ, "TOWLINE_INTERFACES": "lo,rxe0"})
        os.environ[checks.SLOWNESS] = "10"
        os.environ["TOWLINE_PEER_TIMEOUT"] = "30"


def needs_rdma(item):
    return hasattr(item, "callspec") and item.callspec.params.get("link") == "rdma"


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("tls") and "link" not in metafunc.fixturenames:
        metafunc.parametrize("_encryption", ["plain", "tls"], indirect=True)


def is_encrypted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("link", params.get("_encryption")) == "tls"


def pytest_collection_modifyitems(config, items):
    if config.getoption("tls"):
        items[:] = filter(is_encrypted, items)
    else:
        items[:] = [i for i in items if not is_encrypted(i) or i.get_closest_marker("tls")]
    rdma = config.getoption("rdma")
    items[:] = [item for item in items if needs_rdma(item) == rdma]
    if rdma:
        items[:] = [
            item
            for item in items
            if not {"heavy", "alone"} & {mark.name for mark in item.iter_markers()}
        ]
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(DEADLINE * (3 if rdma else 1)))


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage would walk through every test's module.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    # pytest-timeout raises from a signal handler, which a deadlock in C would never reach.
    seconds = item.get_closest_marker("timeout").args[0] + 60
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def forbid_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI must run every test, but this one was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = forbid_skip_in_ci((yield))
    if report.failed:
        item.stash[FAILED] = True
    if report.failed and item.config.getoption("rdma"):
        # A guest that crashes, or runs out of time, never gets to pytest's summary.
        os.write(item.config.stash[STDERR], f"\n{report.longreprtext}\n".encode())
    return report


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    start_fork_server()


@pytest.fixture(autouse=True)
def _encryption(request):
    """The encrypted case of a test that is marked `tls` and has no `link`."""
    if getattr(request, "param", None) == "tls":
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.setenv("TOWLINE_TRANSPORTS", "tcp")
        monkeypatch.setenv("TOWLINE_ENCRYPT", "1")


@pytest.fixture(params=["shm", "tcp", "tls", "rdma"])
def link(request, monkeypatch):
    transport = "rdma" if request.param == "rdma" else TRANSPORTS[request.param][0][0]
    monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
    if request.param == "ipc":
        monkeypatch.setenv("TOWLINE_TRANSPORTS", "shm,cuda")
    if request.param == "ring":
        monkeypatch.setenv("TOWLINE_SINGLE_COPY", "off")
    if request.param == "tls":
        monkeypatch.setenv("TOWLINE_ENCRYPT", "1")
        return "tcp"
    return request.param


@pytest.fixture
def adopt(request):
    """Ends and checks each adopted child after the test."""
    with contextlib.ExitStack() as stack:

        def adopt(child):
            stack.callback(lambda: child.finish(patient=FAILED not in request.node.stash))
            return child

        yield adopt


@pytest.fixture
def spawn(adopt):
    return lambda function, *args, **options: adopt(Child(function, *args, **options))


def stretch_timeout(options):
    if checks.SLOWNESS in os.environ and "peer_timeout" in options:
        return {**options, "peer_timeout": checks.stretched(options["peer_timeout"])}
    return options


@pytest.fixture
def remote(adopt):
    def remote(target=None, **options):
        other = adopt(Remote(target, **stretch_timeout(options)))
        other.hear()
        return other

    return remote


@pytest.fixture
def new_node(adopt):
    # It names `adopt` so as to be torn down first: children may be waiting for its nodes to go.
    nodes = []

    def new_node(**options):
        nodes.append(towline.Node(**stretch_timeout(options)))
        return nodes[-1]

    yield new_node
    for node in nodes:
        node.close(abort=True).wait()


@pytest.fixture
def node(link, new_node):
    return new_node()


@pytest.fixture
def connected(node, remote):
    def connected(to=node, **options):
        with to.listen() as listener:
            other = remote(listener.address, **options)
        return to.accept().wait(), other

    return connected


@pytest.fixture
def pair(node, new_node):
    with node.listen() as listener:
        to_node = new_node().connect(listener.address).wait()
    return node.accept().wait(), to_node


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "1000")


@pytest.fixture
def impatient(link, new_node, remote):
    """A stall can lose the peer before `start` has returned. The set-up is then made anew."""

    def impatient(start):
        for _ in range(10):
            other = remote(peer_timeout=1000)
            address = other.run(lambda side: side.node.listen().address)
            node = new_node(peer_timeout=0.5)
            with contextlib.suppress(towline.ConnectError, towline.PeerLost):
                started = start(node, node.connect(address).wait(), other)
                if not node.stats()["peers_lost"]:
                    return started
        raise AssertionError("the peer was always lost before the set-up had ended")

    return impatient


@pytest.fixture
def network():
    with contextlib.closing(Network()) as network:
        yield network
