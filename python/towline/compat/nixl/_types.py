"""NIXL's enums, exceptions and plain records."""

from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""
HAVE_UCX_GPU_DEVICE_API = False

nixl_mem_t = IntEnum("nixl_mem_t", "DRAM_SEG VRAM_SEG BLK_SEG OBJ_SEG FILE_SEG", start=0)
DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t

nixl_xfer_op_t = IntEnum("nixl_xfer_op_t", "NIXL_READ NIXL_WRITE", start=0)
NIXL_READ, NIXL_WRITE = nixl_xfer_op_t

nixl_cost_t = IntEnum("nixl_cost_t", "NIXL_COST_ANALYTICAL_BACKEND", start=0)
(NIXL_COST_ANALYTICAL_BACKEND,) = nixl_cost_t


class nixl_thread_sync_t(IntEnum):
    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = nixl_thread_sync_t
NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


class nixl_status_t(IntEnum):
    NIXL_IN_PROG = 1
    NIXL_SUCCESS = 0
    NIXL_ERR_NOT_POSTED = -1
    NIXL_ERR_INVALID_PARAM = -2
    NIXL_ERR_BACKEND = -3
    NIXL_ERR_NOT_FOUND = -4
    NIXL_ERR_MISMATCH = -5
    NIXL_ERR_NOT_ALLOWED = -6
    NIXL_ERR_REPOST_ACTIVE = -7
    NIXL_ERR_UNKNOWN = -8
    NIXL_ERR_NOT_SUPPORTED = -9


(
    NIXL_IN_PROG,
    NIXL_SUCCESS,
    NIXL_ERR_NOT_POSTED,
    NIXL_ERR_INVALID_PARAM,
    NIXL_ERR_BACKEND,
    NIXL_ERR_NOT_FOUND,
    NIXL_ERR_MISMATCH,
    NIXL_ERR_NOT_ALLOWED,
    NIXL_ERR_REPOST_ACTIVE,
    NIXL_ERR_UNKNOWN,
    NIXL_ERR_NOT_SUPPORTED,
) = nixl_status_t


class NixlError(Exception):
    """Its text is NIXL's, which is the name of a status, and then the cause and the cure."""

    _status = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self._status, super().__str__()]))


class nixlNotPostedError(NixlError):
    _status = "NIXL_ERR_NOT_POSTED"


class nixlInvalidParamError(NixlError):
    _status = "NIXL_ERR_INVALID_PARAM"


class nixlBackendError(NixlError):
    _status = "NIXL_ERR_BACKEND"


class nixlNotFoundError(NixlError):
    _status = "NIXL_ERR_NOT_FOUND"


class nixlMismatchError(NixlError):
    _status = "NIXL_ERR_MISMATCH"


class nixlNotAllowedError(NixlError):
    _status = "NIXL_ERR_NOT_ALLOWED"


class nixlRepostActiveError(NixlError):
    _status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(NixlError):
    _status = "NIXL_ERR_UNKNOWN"


class nixlNotSupportedError(NixlError):
    _status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(NixlError):
    _status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlCancelledError(NixlError):
    _status = "NIXL_ERR_CANCELED"


class nixlNoTelemetryError(NixlError):
    _status = "NIXL_ERR_NO_TELEMETRY"


@dataclass
class nixlAgentConfig:
    """Only the listen thread, its port and telemetry have an effect. A node always has a thread of
    its own, and any thread may use it."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = NIXL_THREAD_SYNC_DEFAULT
    numWorkers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False
    etcdWatchTimeout: timedelta = timedelta(seconds=5)


@dataclass
class nixlXferTelemetry:
    """Times are in microseconds, and `startTime` is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


def as_bytes(text: str | bytes | bytearray) -> bytes:
    """NIXL takes text and bytes alike, for messages and for names."""
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"expected str or bytes, not {type(text).__name__}")
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def as_text(name: str | bytes | bytearray) -> str:
    return as_bytes(name).decode(errors="surrogateescape")
