"""These tests run on a stand-in for the CUDA driver; with TOWLINE_TEST_GPU=1, on the real one."""

import os
import subprocess
from pathlib import Path

import pytest

REAL = os.environ.get("TOWLINE_TEST_GPU") == "1"

collect_ignore = [] if REAL else ["test_gpu_libraries.py"]


@pytest.fixture(scope="session")
def stand_in_path(tmp_path_factory):
    """UCX finds the driver and NVML by their names, among the libraries that are loaded."""
    folder = tmp_path_factory.mktemp("driver")
    path, nvml = folder / "libcuda.so.1", folder / "libnvidia-ml.so.1"
    for library, source, *needs in (nvml, "nvml"), (path, "stand_in", nvml):
        sources = Path(__file__).parent.glob(f"{source}*.c")
        options = ["-shared", "-fPIC", "-pthread", "-Xlinker", f"-soname={library.name}"]
        options += ["-Xlinker", "--no-as-needed", "-Xlinker", "-rpath=$ORIGIN"]
        subprocess.run(["cc", *options, *sources, *needs, "-o", library], check=True)
    return str(path)


@pytest.fixture(autouse=True)
def _driver(request, monkeypatch):
    if not REAL:
        monkeypatch.setenv("TOWLINE_CUDA_LIBRARY", request.getfixturevalue("stand_in_path"))
