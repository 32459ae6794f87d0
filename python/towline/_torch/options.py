"""The options of a collective, which torch passes as one object."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d


@dataclass
class Options:
    """The loose arguments of a call, under the names that torch's options objects give them."""

    rootRank: int = 0
    rootTensor: int = 0
    reduceOp: Any = None
    timeout: timedelta | None = None
    asyncOp: bool = True


KINDS = frozenset(
    [Options, *(kind for name, kind in vars(c10d).items() if name.endswith("Options"))]
)
