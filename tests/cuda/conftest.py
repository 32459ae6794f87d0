"""These tests run on a stand-in for the CUDA driver; with TOWLINE_TEST_GPU=1, on the real one."""

import os
import subprocess
from pathlib import Path

import pytest

REAL = os.environ.get("TOWLINE_TEST_GPU") == "1"

collect_ignore = [] if REAL else ["test_gpu_libraries.py"]


@pytest.fixture(scope="session")
def stand_in_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "stand_in.so"
    source = Path(__file__).with_name("stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", path], check=True)
    return str(path)


@pytest.fixture(autouse=True)
def _driver(request, monkeypatch):
    if not REAL:
        monkeypatch.setenv("TOWLINE_CUDA_LIBRARY", request.getfixturevalue("stand_in_path"))
