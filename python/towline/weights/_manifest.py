"""What a rank's publication holds, and where."""

import json
from typing import NamedTuple, TypeAlias

from towline.weights._boxes import Box


class Piece(NamedTuple):
    """A box of a tensor, contiguous in a region from `offset` on."""

    dtype: str
    item_size: int
    shape: tuple[int, ...]
    """That of the whole tensor."""
    box: Box
    offset: int
    on_gpu: bool = False


Manifest: TypeAlias = dict[str, Piece]


def encode(manifest: Manifest) -> bytes:
    return json.dumps(manifest, separators=(",", ":")).encode()


def decode(data: bytes | bytearray) -> Manifest:
    return {
        name: Piece(dtype, item_size, tuple(shape), tuple(map(tuple, box)), offset, on_gpu)
        for name, (dtype, item_size, shape, box, offset, on_gpu) in json.loads(data).items()
    }
