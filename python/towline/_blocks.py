"""Turns any integer array or tensor of blocks into the one layout that the library reads."""

import numpy as np
import numpy.typing as npt

_ROW = "(local_offset, remote_offset, length)"


def as_rows(blocks: npt.ArrayLike) -> npt.NDArray[np.int64]:
    rows = np.asarray(blocks)
    if rows.ndim == 0:
        raise TypeError(f"blocks is a list or an array of {_ROW}, not {type(blocks).__name__}")
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"blocks must hold integers, not {rows.dtype}: convert it with astype(int)")
    if rows.size and (rows.ndim != 2 or rows.shape[1] != 3):
        raise ValueError(f"blocks must have the shape (n, 3), for {_ROW}, not {rows.shape}")
    return np.require(rows, np.int64, ["C", "A"])
