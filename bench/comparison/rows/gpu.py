"""The row of GPU memory."""

from collections.abc import Iterator

from sides.job import Job

from comparison.contenders import CudaMemcpy, TowlineOnGpu
from comparison.line import KIB, MIB, Line, blocking

SIZE = 256 * MIB


def p23() -> Iterator[Line]:
    """256 MiB between two processes on one GPU, to and from it, and as blocks, against cudaMemcpy.

    The baseline is one copy of 256 MiB within one process, and a wait for its stream; its host
    memory is pinned. towline's is an ordinary array of the other process. The blocks have 16 KiB,
    lie at random places in two pools of 512 MiB on the GPU, and are read in one batch.
    """
    within = blocking(Job("within", SIZE))
    blocks = blocking(Job("blocks", 16 * KIB, blocks=SIZE // (16 * KIB)))
    yield Line("GPU to GPU", TowlineOnGpu(within), (CudaMemcpy(within),), 0.8, 0.95)
    for label, work in ("host to GPU", "upload"), ("GPU to host", "download"):
        job = blocking(Job(work, SIZE))
        yield Line(label, TowlineOnGpu(job), (CudaMemcpy(job),), 0.7, 0.95)
    yield Line("16 KiB blocks", TowlineOnGpu(blocks), (CudaMemcpy(within),), 0.5, 0.95)


ROWS = (p23,)
