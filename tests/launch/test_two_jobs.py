"""The ranks of two jobs never form one group."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import towline
from harness import eventually, require, require_modules

pytestmark = pytest.mark.timeout(360)  # Launchers are slow to start on a busy machine.

# Rank 0 of job 1 and rank 1 of job 10 start first, and have only each other to find.
PROGRAM = """
import pathlib, sys, time, numpy as np, towline
folder, job = pathlib.Path(sys.argv[1]), int(sys.argv[2])
if towline._core._launch()[0] == (job == 1):
    while not (folder / "go").exists():
        time.sleep(0.01)
else:
    (folder / f"early {job}").touch()
    while len(list(folder.glob("early *"))) < 2:
        time.sleep(0.01)
    try:
        towline.Group.from_env(timeout=1, name="early")
        sys.exit("two jobs have met")
    except towline.Error:
        (folder / f"alone {job}").touch()
with towline.Group.from_env(timeout=300) as group:
    group.allreduce(total := np.array([job])).wait()
    assert total == 2 * job
"""


def run_two_jobs(network, folder, launcher):
    prefix = network.host().prefix
    command = [*prefix, *launcher, sys.executable, "-c", PROGRAM, folder]
    jobs = [subprocess.Popen([*command, job], stdin=subprocess.DEVNULL) for job in ("1", "10")]
    try:
        eventually(lambda: len(list(folder.glob("alone *"))) == 2, 300)
        (folder / "go").touch()
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
            job.wait()


@pytest.fixture
def shared_store(monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_STORE", (tmp_path / "store").as_uri())


@pytest.fixture
def hydra():
    if not shutil.which("mpiexec.hydra"):
        pytest.skip("needs MPICH's mpiexec.hydra")
    return ["mpiexec.hydra", "-n", "2"]


def test_jobs_of_mpich_on_one_host(network, tmp_path, hydra):
    run_two_jobs(network, tmp_path, [*hydra, "sh", "-c", '"$@"; exit $?', "wrapper"])


def test_jobs_of_mpich_with_a_pmi_port(network, tmp_path, hydra):
    run_two_jobs(network, tmp_path, [*hydra, "-pmi-port"])


def test_pmi_port_with_two_proxies_is_refused_by_every_rank(network, hydra):
    hosts = ["-pmi-port", "-launcher", "fork", "-hosts", "localhost,127.0.0.2"]
    program = "import towline\ntry: towline.Group.from_env()\nexcept ValueError as e: print(e)"
    command = [*network.host().prefix, *hydra, *hosts, sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout.count("leave out -pmi-port") == 2


def test_jobs_of_mpich_with_two_proxies_on_one_store(network, tmp_path, hydra, shared_store):
    hosts = ["-launcher", "fork", "-hosts", "localhost,127.0.0.2"]
    run_two_jobs(network, tmp_path, [*hydra, *hosts])


def test_jobs_of_another_launcher_with_mpichs_variables(network, tmp_path):
    script = """PMI_RANK=0 MPI_LOCALNRANKS=2 "$@" & PMI_RANK=1 MPI_LOCALNRANKS=2 "$@" && wait $!"""
    run_two_jobs(network, tmp_path, ["env", "PMI_SIZE=2", "sh", "-c", script, "launcher"])


def test_jobs_of_open_mpi_on_one_store(network, tmp_path, shared_store, monkeypatch):
    require("mpirun", "--version")
    # Two that start at once would race to make the same directory.
    script = 'TMPDIR=$(mktemp -d) exec mpirun --allow-run-as-root --oversubscribe -n 2 "$@"'
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_two_jobs(network, tmp_path, ["sh", "-c", script, "launcher"])


def test_jobs_of_torchrun_on_one_store(network, tmp_path, shared_store):
    require_modules("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    run_two_jobs(network, tmp_path, [*torchrun, "--standalone", "--local-addr=127.0.0.1"])


def test_rank_that_cannot_see_its_mpirun_asks_for_a_name():
    require(*(hidden := ["unshare", "--pid", "--fork", "--mount-proc"]), "true")
    variables = ["PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALNRANKS=2"]
    program = [sys.executable, "-c", "import towline; towline.Group.from_env(timeout=1)"]
    done = subprocess.run([*hidden, "env", *variables, *program], capture_output=True, text=True)
    assert "ValueError" in done.stderr and "TOWLINE_JOB" in done.stderr


def form(_, timeout):
    try:
        with towline.Group.from_env(timeout=timeout) as group:
            group.allreduce(total := np.array([1])).wait()
            return total.item()
    except towline.Timeout as error:
        return str(error)


PLAIN = ("RANK", {"WORLD_SIZE": "2"})
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("rank", "common", "differing"),
    [
        (*PLAIN, "TOWLINE_JOB"),
        (*PLAIN, "MASTER_ADDR"),
        (*PLAIN, "MASTER_PORT"),
        (*PLAIN, "TORCHELASTIC_RUN_ID"),
        ("RANK", {"WORLD_SIZE": "2", **SRUN}, "SLURM_STEP_ID"),
        ("RANK", {"WORLD_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "2"}, "PMIX_NAMESPACE"),
        ("SLURM_PROCID", SRUN, "SLURM_CLUSTER_NAME"),
        ("SLURM_PROCID", SRUN, "SLURM_JOB_ID"),
    ],
)
def test_ranks_meet_only_if_their_variables_name_one_job(
    spawn, shared_store, rank, common, differing
):
    def start(number, value, timeout):
        return spawn(form, timeout, env={**common, rank: number, differing: value})

    first = start("0", "1", 30)
    assert f"{differing}=2" in start("1", "2", 0.3).join()
    assert [start("1", " 1\r", 30).join(), first.join()] == [2, 2]
