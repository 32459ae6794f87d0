"""What torch knows of this host's accelerators. Without torch, there are none."""

import importlib
from typing import Any


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def check_cuda_available() -> bool:
    """Whether torch can use a CUDA device."""
    return bool((torch := _module("torch")) and torch.cuda.is_available())


def get_cuda_version() -> str | None:
    """The version of CUDA for which torch was built, such as "12.1"."""
    version: str | None = (torch := _module("torch")) and torch.version.cuda
    return version


def get_cuda_arch() -> str | None:
    """The architecture of the current device, such as "sm_80"."""
    if not check_cuda_available():
        return None
    return "sm_{}{}".format(*_module("torch").cuda.get_device_capability())


def check_npu_available() -> bool:
    """Whether torch can use an Ascend NPU."""
    return bool(_module("torch_npu") and _module("torch").npu.is_available())
