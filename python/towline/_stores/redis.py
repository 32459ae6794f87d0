"""A store in Redis or Valkey. docs/discovery.md also gives the layout:

towline:format            "1"
towline:key:KEY           A string with the value, and with Redis's own expiry.
towline:index...          An index of directories' keys, which redis_index.py describes.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from towline import _core
from towline._stores import redis_index
from towline._stores.adapter import Adapter
from towline._stores.store import Native, Store, encode

if TYPE_CHECKING:
    from towline._stores.store import Value

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise _core.Unsupported("a Redis store needs redis-py: pip install 'towline[redis]'") from error

T = TypeVar("T")

FORMAT = 1
FORMAT_KEY = "towline:format"
PREFIX = "towline:key:"
RIGHTS = "~towline:* +get +set +del +incrby +scan +eval +select +exists +zadd +zrem +zrangebylex"
PAUSE = 0.05  # Seconds between two tries at a server that is away.

# With these answers Redis has changed nothing, and expects to be asked again.
NOT_NOW = re.compile(r"\b(NOREPLICAS|BUSY) ")
# This is how Redis says that the user may not run a script's command.
SCRIPT_REFUSED = re.compile("The user executing the script|ACL failure in script")

# KEYS: the key, and the index if the key belongs there. ARGV: whether a value is expected (or
# "any"), that value, whether one is stored, that value, milliseconds.
SWAP = """
if ARGV[1] ~= 'any' and redis.call('GET', KEYS[1]) ~= (ARGV[1] == '1' and ARGV[2]) then return 0 end
if KEYS[2] and ARGV[3] == '0' then redis.call('ZREM', KEYS[2], KEYS[1])
elseif KEYS[2] then redis.call('ZADD', KEYS[2], 0, KEYS[1]) end
if ARGV[3] == '0' then redis.call('DEL', KEYS[1])
elseif ARGV[5] == '0' then redis.call('SET', KEYS[1], ARGV[4])
else redis.call('SET', KEYS[1], ARGV[4], 'PX', ARGV[5]) end
return 1
"""

# The sum is read back as text, since Lua's numbers do not hold 64 bits.
INDEXED_ADD = """
redis.call('ZADD', KEYS[2], 0, KEYS[1])
redis.call('INCRBY', KEYS[1], ARGV[1])
return redis.call('GET', KEYS[1])
"""


def open_redis(url: str, timeout: float) -> Store:
    store = Native(_core._bridge_store(Adapter(Redis(url, timeout), owned=True)))
    store.url, store._label = url, without_password(url)
    return store


def without_password(url: str) -> str:
    """A password comes before an "@" or after a "?", and may itself hold either."""
    scheme, _, rest = url.partition("://")
    before, _, after = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in before else after.partition('?')[0]}"


def milliseconds(ttl: float | None) -> int:
    return 0 if ttl is None else max(1, math.ceil(ttl * 1000))


def execute(pipeline: Any) -> list[Any]:
    """Raises the first error as Redis gave it. redis-py would add the key and the value."""
    results: list[Any] = pipeline.execute(raise_on_error=False)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def swap(
    client: Any, key: str, before: tuple[int | str, bytes], value: bytes | None, ttl: float | None
) -> Any:
    keys = [PREFIX + key, redis_index.KEY] if redis_index.covers(key) else [PREFIX + key]
    after = (int(value is not None), value or b"", milliseconds(ttl))
    return client.eval(SWAP, len(keys), *keys, *before, *after)


def make_client(url: str, timeout: float) -> Any:
    """Raises TypeError or ValueError for a bad URL, and does not connect."""
    if not re.fullmatch(r"/?\d*/?", urlsplit(url).path):
        raise ValueError(url)  # redis-py would take it for database 0.
    client = redis.Redis.from_url(
        url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
        protocol=2,  # Which every server and proxy speaks.
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        max_connections=1 << 20,
        retry=Retry(NoBackoff(), 0),  # Its own retries would repeat an add.
    )
    # A URL's options outrank arguments, and it may be shared with programs that want text.
    client.connection_pool.connection_kwargs.update(decode_responses=False, encoding="utf-8")
    client.connection_pool.make_connection()  # Only this refuses an unknown option.
    return client


class Redis(Store):
    """The library checks the arguments of these methods, and polls get() to wait for a key."""

    def __init__(self, url: str, timeout: float) -> None:
        self._timeout = timeout
        self._name = without_password(url)
        self._closed = self._checked = False
        try:
            self._client = make_client(url, min(timeout, 1e6))
        except (TypeError, ValueError):  # Its text may quote a piece of the password.
            raise ValueError(
                f"cannot read the URL {self._name}: write redis://:password@host:port/number, with "
                "the password's punctuation escaped as by urllib.parse.quote(password, safe=''), "
                "and after a ? only options of redis-py's connections"
            ) from None
        try:
            self._call(lambda: None)
        except BaseException:
            self.close()
            raise

    def set(self, key: str, value: Value, *, ttl: float | None = None) -> None:
        self.set_many({key: value}, ttl=ttl)

    def set_many(self, mapping: Mapping[str, Value], *, ttl: float | None = None) -> None:
        def send() -> None:
            pipeline = self._client.pipeline(transaction=False)
            for key, value in mapping.items():
                if redis_index.covers(key):
                    swap(pipeline, key, ("any", b""), encode("value", value), ttl)
                else:
                    pipeline.set(PREFIX + key, value, px=milliseconds(ttl) or None)
            execute(pipeline)

        # Every join sets a key in this way, so the index is pruned as fast as it grows.
        if ttl is not None and any(map(redis_index.covers, mapping)):
            self._call(lambda: redis_index.prune_some(self._client))
        self._call(send)

    def get_many(self, keys: Iterable[str]) -> list[bytes | None]:
        def send() -> list[Any]:
            pipeline = self._client.pipeline(transaction=False)
            for name in names:
                pipeline.get(name)
            return execute(pipeline)

        names = [PREFIX + key for key in keys]
        return self._call(send)

    def get(self, key: str, *, timeout: float | None = 0) -> bytes:
        value: bytes | None = self._call(lambda: self._client.get(PREFIX + key))
        if value is None:
            raise _core.NotFound(key)
        return value

    def add(self, key: str, n: int) -> int:
        def send() -> Any:
            if redis_index.covers(key):
                return self._client.eval(INDEXED_ADD, 2, PREFIX + key, redis_index.KEY, n)
            return self._client.incrby(PREFIX + key, n)

        return int(self._call(send, repeatable=False))

    def _swap(
        self, key: str, expected: bytes | None, value: bytes | None, ttl: float | None
    ) -> bool:
        before = (int(expected is not None), expected or b"")
        return bool(
            self._call(lambda: swap(self._client, key, before, value, ttl), repeatable=False)
        )

    def delete(self, key: str) -> None:
        if redis_index.covers(key):
            self._call(lambda: swap(self._client, key, ("any", b""), None, None))
        else:
            self._call(lambda: self._client.delete(PREFIX + key))

    def keys(self, prefix: str = "") -> list[str]:
        if redis_index.covers(prefix):
            found = self._call(lambda: redis_index.find(self._client, PREFIX, prefix))
        else:
            pattern = PREFIX + re.sub(r"[\\*?\[\]]", r"\\\g<0>", prefix) + "*"
            found = self._call(lambda: list(self._client.scan_iter(match=pattern, count=1000)))
        return [key[len(PREFIX) :].decode(errors="replace") for key in found]

    def close(self) -> None:
        self._closed = True
        self._client.close()

    def _check_format(self) -> None:
        """Runs again after each outage, since another server may have taken over."""
        found = self._client.get(FORMAT_KEY)
        if found is None:
            if self._client.set(FORMAT_KEY, FORMAT, nx=True):
                redis_index.mark_complete(self._client)  # towline has stored nothing here yet.
        elif found != b"%d" % FORMAT:
            raise _core.Unsupported(
                f"the store at {self._name} has format {found[:20].decode(errors='replace')}, and "
                f"this towline reads {FORMAT}. Upgrade towline, or use another database"
            )
        self._checked = True

    def _lacks_rights(self, error: Exception) -> Exception:
        return _core.AuthError(
            f"the store at {self._name} refused us ({error}). Allow its user {RIGHTS}"
        )

    def _call(self, command: Callable[[], T], *, repeatable: bool = True) -> T:
        deadline = time.monotonic() + self._timeout
        while True:
            sent = False
            try:
                # A command that must not be repeated is sent only after the server has answered.
                if not (self._checked and repeatable):
                    self._check_format()
                sent = True
                return command()
            except redis.exceptions.NoPermissionError as error:
                raise self._lacks_rights(error) from None
            except redis.AuthenticationError as error:
                raise _core.AuthError(
                    f"the store at {self._name} refused us ({error}). Give the password in the "
                    "URL, as in redis://:password@host:port"
                ) from None
            except redis.TimeoutError:
                raise _core.Timeout(
                    f"the store at {self._name} did not answer within {self._timeout:g} s, so a "
                    "change may or may not have been made. Check that it is not frozen"
                ) from None
            except redis.ConnectionError as error:
                self._checked = False
                if sent and not repeatable:
                    raise _core.PeerLost(
                        f"the store at {self._name} went away before it answered, so the change "
                        "may or may not have been made"
                    ) from None
                if self._closed or time.monotonic() >= deadline:
                    raise _core.ConnectError(f"no store answers at {self._name}: {error}") from None
            except (redis.ReadOnlyError, redis.exceptions.MasterDownError) as error:
                # Nothing was changed. After a failover, the name leads to the new primary.
                self._checked = False
                self._client.connection_pool.disconnect(inuse_connections=False)
                if self._closed or time.monotonic() >= deadline:
                    raise _core.ConnectError(
                        f"the store at {self._name} is a replica ({error}): open its primary"
                    ) from None
            except redis.exceptions.OutOfMemoryError as error:
                raise _core.LimitExceeded(f"the store at {self._name} is full: {error}") from None
            except redis.RedisError as error:
                if "not an integer" in str(error) or "overflow" in str(error):
                    raise ValueError(f"cannot add to that key: {error}") from None
                if SCRIPT_REFUSED.search(str(error)):
                    raise self._lacks_rights(error) from None
                if not NOT_NOW.search(str(error)):
                    raise _core.Error(f"the store at {self._name} failed: {error}") from None
                if self._closed or time.monotonic() >= deadline:
                    raise _core.ConnectError(
                        f"the store at {self._name} has refused calls for {self._timeout:g} s "
                        f"({error}). Check its replicas, and the scripts that it runs"
                    ) from None
            time.sleep(PAUSE)
