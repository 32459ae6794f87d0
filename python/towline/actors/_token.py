"""Which token opens which pool."""

import os
import secrets
import tempfile
from pathlib import Path

from towline._core import AuthError

known: dict[str, bytes] = {}  # By the address of a pool that this process has started or reached.
inherited: bytes | None = None  # In a pool's process: that pool's.
hosted: list[bytes] = []  # Of each pool that has a part in this process, as its owner or not.


def choose(given: str | bytes | None = None) -> bytes:
    if not isinstance(given, str | bytes | None):
        raise TypeError(f"token must be a string, not {type(given).__name__}")
    from_environment = os.environb.get(b"TOWLINE_TOKEN", b"").strip()
    return os.fsencode(given or "").strip() or inherited or from_environment or _from_file()


def of_pool(address: str) -> bytes:
    """A pool that an actor has started has the token of that actor's, unless it was given one."""
    return known.get(address) or inherited or (hosted[-1] if hosted else choose())


def _from_file() -> bytes:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(folder, "towline", "token")
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            about, token = os.fstat(file.fileno()), file.read().strip()
    except OSError as error:
        raise AuthError(
            f"cannot keep a token in {path} ({error}): pass token=, or set TOWLINE_TOKEN"
        ) from error
    if about.st_uid != os.geteuid() or about.st_mode & 0o077 or not token:
        raise AuthError(
            f"the token in {path} is empty or open to other users: delete the file, and a new one "
            "is made"
        )
    return token


def _create(path: Path) -> None:
    """Of programs that race, one wins, and none reads half a token."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return
