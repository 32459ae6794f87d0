"""xoscar's constants. Programs read them; towline puts nothing in these folders."""

import os
from pathlib import Path

XOSCAR_TEMP_DIR = Path(os.environ.get("XOSCAR_DIR", "").strip() or Path.home()) / ".xoscar"
XOSCAR_UNIX_SOCKET_DIR = XOSCAR_TEMP_DIR / "socket"
XOSCAR_CONNECT_TIMEOUT = 8
