"""Which box of a DTensor this rank holds."""

from typing import Any

from towline.weights._boxes import Box, lengths


def local_part(dtensor: Any) -> tuple[Any, Box]:
    coordinates = dtensor.device_mesh.get_coordinate()
    local = dtensor.detach().to_local()
    if hasattr(local, "wait"):  # It is the result of a collective.
        local = local.wait()
    if coordinates is None or not local.numel():  # torch gives such a tensor any empty shape.
        return local.new_empty(0), ((0, 0),) * max(dtensor.ndim, 1)
    held = [[range(length)] for length in dtensor.shape]
    for placement, ranks, rank in zip(
        dtensor.placements, dtensor.device_mesh.shape, coordinates, strict=True
    ):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(
                f"a DTensor with the placement {placement!r} does not hold final values: "
                "redistribute() it to Shard or Replicate"
            )
        # FSDP on top of tensor parallelism takes its share out of each of several parts.
        parts = int(getattr(placement, "split_factor", 1))
        indices = held[placement.dim]
        held[placement.dim] = [
            run
            for part in range(parts)
            for run in _chunk(_chunk(indices, parts, part), ranks, rank)
        ]
    box = tuple((runs[0].start, runs[-1].stop) if runs else (0, 0) for runs in held)
    if lengths(box) != tuple(local.shape):
        raise ValueError(
            f"the placements {dtensor.placements} do not make its local tensor one box of the "
            "whole: redistribute() it, or pass Shard(local, offsets, shape)"
        )
    return local, box


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Cuts a sequence of indices as torch.chunk() does, and gives one piece."""
    size = -(-sum(map(len, runs)) // count)
    start, piece = index * size, []
    for run in runs:
        piece.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in piece if run]
