"""SlimeRPC's exceptions."""


class RpcError(Exception):
    """A call failed."""


class RpcTimeoutError(RpcError, TimeoutError):
    """No reply has come yet. The future can be waited for again."""


class RemoteRpcError(RpcError):
    """The handler raised. The text ends with its traceback."""

    def __init__(
        self, message: str, *, type_name: str | None = None, traceback: str | None = None
    ) -> None:
        super().__init__(f"{type_name}: {message}" if type_name else message)
        self.message, self.type_name, self.traceback = message, type_name, traceback

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.args[0], self.traceback]))
