"""An index of directories' keys in Redis, whose SCAN would walk the keys of every program.

towline:index             A sorted set of the Redis keys that `covers`, all with the score 0.
towline:index:complete    Present once the index has every such key.
towline:index:cursor      Where `prune_some` goes on.

A script changes a key and its entry in one step. An entry outlasts a key that expires, so readers
check each one. Keys that were stored without an index are added by the first listing.
"""

import contextlib
import re
from typing import Any

KEY = "towline:index"
COMPLETE = "towline:index:complete"
CURSOR = "towline:index:cursor"
SCOPE = re.compile(r"towline/[0-9]+:")  # Not only at the start, since a store may be prefixed.
PAGE = 1000  # Entries for one command, so that none keeps Redis busy for long.
PRUNED_AT_ONCE = 16

# KEYS: the index, and then entries. Gives those whose keys exist, and removes the others. That may
# fail, as on a replica.
EXISTING = """
local found = {}
for i = 2, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 1 then found[#found + 1] = KEYS[i]
  else redis.pcall('ZREM', KEYS[1], KEYS[i]) end
end
return found
"""

# KEYS: the index and the cursor. Gives the next ARGV[1] entries, and starts again after the last.
NEXT_ENTRIES = """
local after = redis.call('GET', KEYS[2]) or ''
local entries = redis.call('ZRANGEBYLEX', KEYS[1], '(' .. after, '+', 'LIMIT', 0, ARGV[1])
redis.call('SET', KEYS[2], entries[tonumber(ARGV[1])] or '')
return entries
"""


def covers(key: str) -> bool:
    """Whether the key is indexed. If a prefix is, then so is every key that begins with it."""
    return SCOPE.search(key) is not None


def mark_complete(client: Any) -> None:
    client.set(COMPLETE, 1)


def find(client: Any, root: str, prefix: str) -> list[bytes]:
    """The Redis keys that begin with `root` and then `prefix`, which the index covers."""
    start = (root + prefix).encode()
    if client.get(COMPLETE) is None:
        return [key for key in build(client, root) if key.startswith(start)]
    found: list[bytes] = []
    low, high = b"[" + start, b"(" + start + b"\xff"  # UTF-8 has no such byte.
    while True:
        entries = client.zrangebylex(KEY, low, high, 0, PAGE)
        found += existing(client, entries)
        if len(entries) < PAGE:
            return found
        low = b"(" + entries[-1]


def build(client: Any, root: str) -> list[bytes]:
    """Walks the database, and gives all the keys that the index covers."""
    from redis import ResponseError  # Only here, so that redis.py can say what to install.

    candidates = client.scan_iter(match=f"{root}*towline/*", count=PAGE)
    keys = [key for key in candidates if covers(key.decode(errors="replace"))]
    with contextlib.suppress(ResponseError):  # A replica, or a full server, is still listed.
        for start in range(0, len(keys), PAGE):
            client.zadd(KEY, dict.fromkeys(keys[start : start + PAGE], 0))
        mark_complete(client)
    return keys


def prune_some(client: Any) -> None:
    """Checks the next few entries, so that those of scopes which nobody lists also go."""
    existing(client, client.eval(NEXT_ENTRIES, 2, KEY, CURSOR, PRUNED_AT_ONCE))


def existing(client: Any, entries: list[bytes]) -> list[bytes]:
    return client.eval(EXISTING, 1 + len(entries), KEY, *entries) if entries else []
