"""Small helpers of xoscar's collectives."""

import importlib
import os
from typing import Any

import numpy as np


def convert_data_to_np_array(data: Any) -> Any:
    """Gives an array as it is, and any other buffer as an array of its bytes."""
    return data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def convert_data_to_cp_array(data: Any) -> Any:
    """Gives a CuPy array as it is, and any other buffer as a CuPy array of its bytes."""
    cupy = importlib.import_module("cupy")
    return data if isinstance(data, cupy.ndarray) else cupy.frombuffer(data, np.uint8)


def get_rank_address_via_env(env_key: str, err_message: str) -> str:
    """The variable's value. If it is not set, raises RuntimeError with `err_message`."""
    if env_key not in os.environ:
        raise RuntimeError(err_message)
    return os.environ[env_key].strip()
