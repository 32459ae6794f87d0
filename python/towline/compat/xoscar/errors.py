"""xoscar's exceptions."""

from typing import Any


class XoscarError(Exception):
    """The base of the others."""


class ActorPoolNotStarted(XoscarError):
    """Programs may name it. The layer never raises it."""


class CannotCancelTask(XoscarError):
    """Programs may name it. The layer never raises it."""


class ActorNotExist(XoscarError):
    """No actor has that uid."""


class ActorAlreadyExist(XoscarError):
    """An actor of that pool has the uid already."""


class NoIdleSlot(XoscarError):
    """Every pool with the label has an actor with the mark."""


class ServerClosed(XoscarError):
    """The pool died or stopped during the call."""


class SendMessageFailed(XoscarError):
    """The call or its reply could not be carried."""


class Return(XoscarError):
    """Raised by an async generator method to answer its call with `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value
