"""UCX-Py's exceptions. UCXError is a sibling of most, so it does not catch them."""

__all__ = [
    "UCXBaseException",
    "UCXCanceled",
    "UCXCloseError",
    "UCXConfigError",
    "UCXConnectionReset",
    "UCXError",
    "UCXMsgTruncated",
    "UCXNotConnected",
    "UCXUnreachable",
    "UCXWarning",
]


class UCXBaseException(Exception):
    pass


class UCXError(UCXBaseException):
    pass


class UCXConfigError(UCXError):
    pass


class UCXCloseError(UCXBaseException):
    pass


class UCXCanceled(UCXBaseException):
    pass


class UCXConnectionReset(UCXBaseException):
    pass


class UCXMsgTruncated(UCXBaseException):
    pass


class UCXNotConnected(UCXBaseException):
    pass


class UCXUnreachable(UCXBaseException):
    pass


class UCXWarning(UserWarning):
    pass
