"""Where the package keeps the C headers and the C library."""

import os

from towline import _core

# They lie beside the extension module, which an editable install keeps apart from this file.
_FOLDER = os.path.dirname(_core.__file__)


def get_include() -> str:
    """The folder that holds `towline/towline.h`, for a C or C++ compiler's `-I`."""
    return os.path.join(_FOLDER, "include")


def get_library_dir() -> str:
    """The folder that holds the C library, for a linker's `-L` and `-rpath`.

    The file for pkg-config is in its folder `pkgconfig`, and those for CMake in `cmake/towline`.
    """
    return os.path.join(_FOLDER, "lib")
