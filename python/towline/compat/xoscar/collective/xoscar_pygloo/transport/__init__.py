"""Devices, each of which names the network interface that a context uses."""

from . import tcp as tcp
from . import uv as uv
from ._device import Device as Device
