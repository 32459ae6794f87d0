"""What each launcher's variables say about a process: its rank, and where the others are."""

import os
import re
from typing import NamedTuple

DEFAULT_PORT = 29500  # torchrun's.
SLURM_PORTS = range(20000, 29000)  # Below those that the kernel hands out.


class Place(NamedTuple):
    rank: int
    size: int
    one_host: bool
    job: str = ""  # Tells jobs on one store apart.
    directory: str = ""  # The job's own, on this host.
    first_host: str = ""  # Where rank 0 is.
    port: int = DEFAULT_PORT


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str) -> int:
    if not setting(name).isdecimal():
        found = f"is {os.environ[name]!r}" if name in os.environ else "is not set"
        raise ValueError(f"the variable {name} {found}, and must be a whole number")
    return int(setting(name))


def find_place() -> Place:
    """Launchers nest, as in `srun torchrun`, so the one that is usually innermost comes first."""
    if setting("RANK"):
        return _counted("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if setting("OMPI_COMM_WORLD_RANK"):
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        job, directory = setting("PMIX_NAMESPACE"), setting("PMIX_SERVER_TMPDIR")
        return _counted(*names)._replace(job=job, directory=directory)
    if setting("MPI_LOCALNRANKS"):  # MPICH's mpirun. Slurm can set PMI_RANK too.
        return _counted("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    # A batch script has SLURM_PROCID as well, though it runs only once.
    if setting("SLURM_PROCID") and (setting("SLURM_STEP_ID") or setting("ENVIRONMENT") != "BATCH"):
        return _under_slurm()
    raise ValueError(
        "no launcher has started this process: run it under `towline run -n 2 -- ...`, torchrun, "
        "mpirun or srun, or call Group(store, rank, size)"
    )


def _counted(rank: str, size: str, local_size: str = "") -> Place:
    place = Place(number(rank), number(size), one_host=setting(local_size) == setting(size))
    if place.rank >= place.size:
        raise ValueError(f"{rank} is {place.rank}, and must be less than {size}, {place.size}")
    return place


def _under_slurm() -> Place:
    size = "SLURM_STEP_NUM_TASKS" if setting("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    hosts = setting("SLURM_STEP_NODELIST") or setting("SLURM_JOB_NODELIST")
    job, step = (number(name) if setting(name) else 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    first_host = _first_of(hosts)
    return _counted("SLURM_PROCID", size)._replace(
        one_host=bool(hosts) and hosts == first_host,
        job=f"{job}.{step}",
        first_host=first_host,
        port=SLURM_PORTS[(job * 101 + step) % len(SLURM_PORTS)],
    )


def _first_of(hosts: str) -> str:
    """Of a list in Slurm's notation: "r[2-3]n[08,11],login" begins with "r2n08"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
