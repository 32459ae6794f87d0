"""The two copies of UCX that a machine may have."""

import ctypes.util
import importlib.metadata


def system_library():
    return ctypes.util.find_library("ucp")


def wheel_library():
    files = importlib.metadata.files("libucx-cu12")
    return str(min(file.locate() for file in files if file.name.startswith("libucp.so")))
