"""These tests run on a stand-in for the CUDA driver; with TOWLINE_TEST_GPU=1, on the real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REAL = os.environ.get("TOWLINE_TEST_GPU") == "1"

collect_ignore = [] if REAL else ["test_gpu_libraries.py"]


def build_stand_in(folder):
    """UCX finds the driver and NVML by their names, among the libraries that are loaded."""
    path, nvml = folder / "libcuda.so.1", folder / "libnvidia-ml.so.1"
    for library, source, *needs in (nvml, "nvml"), (path, "stand_in", nvml):
        sources = Path(__file__).parent.glob(f"{source}*.c")
        options = ["-shared", "-fPIC", "-pthread", "-Xlinker", f"-soname={library.name}"]
        options += ["-Xlinker", "--no-as-needed", "-Xlinker", "-rpath=$ORIGIN"]
        subprocess.run(["cc", *options, *sources, *needs, "-o", library], check=True)
    return str(path)


@pytest.fixture(scope="session")
def stand_in_path(tmp_path_factory):
    """tests/rdma/run.sh builds it beforehand, since compiling is slow in its guest."""
    built = os.environ.get("TOWLINE_TEST_STAND_IN")
    return built or build_stand_in(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def _driver(request, monkeypatch):
    if not REAL:
        monkeypatch.setenv("TOWLINE_CUDA_LIBRARY", request.getfixturevalue("stand_in_path"))


@pytest.fixture(autouse=True)
def _long_peer_timeout(monkeypatch):
    """Tests freeze peers that must stay alive, and a node stands still while it stops copies."""
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "30")


@pytest.fixture
def neighbours(remote):
    """Two connected children, each with those variables."""

    def neighbours(first_env=None, second_env=None):
        first = remote(env=first_env, peer_timeout=100)  # A test may freeze it for long.
        second = remote(
            first.run(lambda side: side.node.listen().address), env=second_env, peer_timeout=100
        )
        first.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
        return first, second

    return neighbours


if __name__ == "__main__":
    print(build_stand_in(Path(sys.argv[1])))
