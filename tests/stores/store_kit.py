"""Servers that a test can kill, freeze and restart, and a store of a user's own."""

import contextlib
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

import towline
from harness import Child, eventually

AWKWARD = ["a/b", "..", "../up", "/", "*", "a*", "?", "[ab]", "\\", " ", "a\nb", "%2F", "A", "a"]
AWKWARD += ["größe", "名前", "\U0001f6a2", "format", "lock", "1:a/member/x", "%s%n", "x" * 255]


def kinds(*names):
    return pytest.mark.parametrize("kind", names, indirect=True)


across_processes = kinds("file", "tcp", "redis")
served = kinds("tcp", "redis")


class Server:
    """Its port stays bound while it is away, so that nobody else is given it."""

    def __init__(self):
        self._keeper = socket.socket()
        self._keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._keeper.bind(("127.0.0.1", 0))
        self.port = self._keeper.getsockname()[1]
        self.url = f"{self.scheme}://127.0.0.1:{self.port}"
        self._process = None

    def restart(self):
        self.kill()
        self.start()

    def close(self):
        self.kill()
        self._keeper.close()


def serve(parent, url, token):
    with towline.serve_store(url, token=token):
        parent.tell()
        parent.hear()


class TcpServer(Server):
    scheme = "tcp"

    def start(self, token=None):
        self._process = Child(serve, self.url, token)
        self._process.hear()

    def kill(self):
        if self._process:
            self._process.finish(patient=False)
        self._process = None

    def freeze(self):
        self._process.freeze()

    def thaw(self):
        self._process.thaw()


class RedisServer(Server):
    scheme = "redis"

    def __init__(self, folder):
        pytest.importorskip("redis")
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self._program:
            pytest.skip("needs the program redis-server or valkey-server")
        self._folder = folder
        super().__init__()

    def start(self, *options):
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(
            [*command, *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        eventually(self._listens, 30)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        stat = Path(f"/proc/{self._process.pid}/stat")
        eventually(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T")

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self):
        import redis

        return redis.Redis("127.0.0.1", self.port, socket_timeout=None)

    def _listens(self):
        assert self._process.poll() is None, "the Redis server has ended"
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", self.port)),
        ):
            return True


class DictStore(towline.Store):
    """The least that a user would write."""

    def __init__(self):
        self.items, self.lock = {}, threading.RLock()

    def set(self, key, value, *, ttl=None):
        with self.lock:
            self.items[key] = value, time.monotonic() + (ttl or 1e9)

    def get(self, key, *, timeout=0):
        if (value := self._live(key)) is None:
            raise towline.NotFound(key)
        return value

    def add(self, key, n):
        with self.lock:
            old = self._live(key)
            total = int(old or 0) + n
            self.items[key] = b"%d" % total, self.items[key][1] if old else 1e18
            return total

    def compare_set(self, key, expected, value):
        with self.lock:
            if same := self._live(key) == expected:
                self.set(key, value)
            return same

    def delete(self, key):
        with self.lock:
            self.items.pop(key, None)

    def keys(self, prefix=""):
        with self.lock:
            return [k for k in self.items if k.startswith(prefix) and self._live(k) is not None]

    def _live(self, key):
        value, expiry = self.items.get(key, (None, 0))
        return value if expiry > time.monotonic() else None


class LastingStore(DictStore):
    """Its keys never expire, so a short lease does not lapse when its thread is held up."""

    def set(self, key, value, *, ttl=None):
        super().set(key, value)


def has(store, key):
    try:
        store.get(key)
    except towline.NotFound:
        return False
    return True
