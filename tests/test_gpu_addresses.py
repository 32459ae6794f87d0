"""A raw address in GPU memory is refused. A stand-in driver says which addresses those are."""

import ctypes
import subprocess

import pytest

import towline

DRIVER = """
int cuPointerGetAttribute(unsigned *type, int attribute, unsigned long long address)
{
    *type = address >> 12; /* 1 is pinned host memory, 2 a device's. */
    return attribute != 2 || *type > 2;
}
"""


def test_address_in_gpu_memory_is_refused(spawn, tmp_path):
    def wrap(parent, path):
        assert len(towline.buffer(0x2000, 8)) == 8
        ctypes.CDLL(path)
        assert len(towline.buffer(0x1000, 8)) == len(towline.buffer(0x3000, 8)) == 8
        with pytest.raises(towline.Unsupported, match="GPU memory"):
            towline.buffer(0x2000, 8)

    path = str(tmp_path / "driver.so")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    spawn(wrap, path).join()
