"""Checks that the tensors of one call agree in dtype and shape, and not only in bytes."""

from collections.abc import Sequence

from torch import Tensor

from towline._torch.tensors import Tensors


def same_type(tensors: Tensors) -> None:
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        names = sorted(map(str, types))
        raise ValueError(f"the tensors have the dtypes {names}: convert them to one")


def alike(tensors: Tensors) -> None:
    """Checks the tensors of a rank that gives several to one collective."""
    if not tensors:
        raise ValueError("the list of tensors is empty: give at least one")
    same_type(tensors)
    if len({(tensor.shape, tensor.layout) for tensor in tensors}) > 1:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise ValueError(f"the tensors have the shapes {shapes}: give them one shape and layout")


def length(parts: Tensors, size: int) -> None:
    if len(parts) != size:
        raise ValueError(f"the list has {len(parts)} tensors: give one for each of {size} ranks")


def shares(parts: Tensors, own: Tensor, rank: int, size: int) -> None:
    """Checks a list with a tensor for each rank. This rank's entry must be like `own`.

    The tensors may differ in size. If all have one size, they must have one shape, as with Gloo.
    """
    length(parts, size)
    same_type([own, *parts])
    even = all(part.numel() == own.numel() for part in parts)
    for index in range(size) if even else [rank]:
        if parts[index].shape != own.shape:
            raise ValueError(
                f"tensor {index} of the list has the shape {tuple(parts[index].shape)}: give it "
                f"the shape of this rank's share, {tuple(own.shape)}"
            )


def gathered(outputs: Sequence[Tensors], inputs: Tensors, size: int) -> None:
    """Checks the lists of an all_gather to which each rank gives several tensors."""
    count = len(inputs)
    if [len(row) for row in outputs] != [count * size] * count:
        raise ValueError(f"{count} inputs need {count} lists of {count * size} tensors as outputs")
    alike([*inputs, *(part for row in outputs for part in row)])


def label(parts: Tensors) -> str | None:
    """Describes a list of uneven shapes, so that the ranks can check that their lists agree."""
    shapes = [tuple(part.shape) for part in parts]
    return None if len(set(shapes)) == 1 else f"shapes {shapes}"


def whole(tensor: Tensor, share: Tensor, size: int) -> None:
    """torch allows the ranks' shares to be concatenated or stacked, along the first dimension."""
    same_type([tensor, share])
    shape = tuple(share.shape)
    stacked = (size, *shape)
    joined = (size * shape[0], *shape[1:]) if shape else stacked
    if tensor.shape not in (joined, stacked):
        raise ValueError(
            f"{size} shares of shape {shape} do not make a tensor of shape {tuple(tensor.shape)}: "
            f"view it as {joined}"
        )


def splits(
    tensor: Tensor,
    rows: Sequence[int],
    output: Tensor,
    output_rows: Sequence[int],
    rank: int,
    size: int,
) -> None:
    same_type([tensor, output])
    sent, kept = _own_share(tensor, rows, rank, size), _own_share(output, output_rows, rank, size)
    if sent != kept:
        raise ValueError(
            f"this rank sends itself {sent} elements, and has room for {kept}: make its share the "
            "same in the input and the output"
        )


def _own_share(tensor: Tensor, rows: Sequence[int], rank: int, size: int) -> int:
    total = len(tensor)
    fits = (len(rows), sum(rows)) == (size, total) and min(rows) >= 0 if rows else not total % size
    if not fits:
        raise ValueError(
            f"a tensor of {total} rows cannot be split {list(rows) or 'evenly'} among {size} "
            "ranks: give a number of rows for each, which add up to the whole"
        )
    return int((rows[rank] if rows else total // size) * tensor.shape[1:].numel())
