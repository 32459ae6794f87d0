"""Group.from_env(), under real launchers and with the variables of others."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import listening, require, require_modules

BIN = Path(sys.executable).parent
PAGE = Path(__file__).parents[2] / "docs/launching.md"
[PROGRAM, *_] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
LAUNCHERS = "RANK|LOCAL_|WORLD_SIZE|MASTER_|TORCHELASTIC_|OMPI_|PMI|MPI_|SLURM_|TOWLINE_(STORE|JOB)"


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in filter(re.compile(LAUNCHERS).match, list(os.environ)):
        monkeypatch.delenv(name)


def launch(command, size, program=PROGRAM):
    done = subprocess.run([*command, sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    total = sum(range(size))
    said = sorted(re.findall(r"rank (\d+) of (\d+): (\d+)", done.stdout))
    assert said == [(str(rank), str(size), str(total)) for rank in range(size)]


def two_groups(parent):
    """A second group needs the first one's port again."""
    sums = []
    for _ in range(2):
        with towline.Group.from_env(timeout=20) as group:
            group.allreduce(total := np.array([group.rank + 1])).wait()
            sums.append(total.item())
    return group.rank, group.size, sums


def check(ranks):
    size = len(ranks)
    expected = [(rank, size, [size * (size + 1) // 2] * 2) for rank in range(size)]
    assert [child.join() for child in ranks] == expected


def test_closing_a_group_closes_the_node_that_it_made(spawn, tmp_path):
    def listening_after_close(parent):
        with towline.Group.from_env() as group:
            assert listening()
        return group.size, listening()

    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TOWLINE_STORE": tmp_path.as_uri()}
    ranks = [spawn(listening_after_close, env={**env, "RANK": rank}) for rank in "01"]
    assert [rank.join() for rank in ranks] == [(2, [])] * 2


def test_under_towline_run():
    launch([BIN / "towline", "run", "-n", "3", "--"], 3)


def test_under_mpirun(network):
    require("mpirun", "--version")
    options = ["--allow-run-as-root", "--oversubscribe", "-n", "3"]
    launch([*network.host().prefix, "mpirun", *options], 3)


@pytest.mark.timeout(360)  # Three processes import torch.
def test_under_torchrun_before_and_beside_torchs_own_group(network):
    require_modules("torch")
    program = f"""{PROGRAM}
import torch.distributed as dist
dist.init_process_group("towline")
towline.Group.from_env().barrier().wait()
dist.barrier()
"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launch([*network.host().prefix, *torchrun, "--master-addr=127.0.0.1"], 2, program)


def test_slurms_variables_join_two_hosts(network, spawn):
    step = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job = {"SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "10.7.0.[2-9]", "ENVIRONMENT": "BATCH"}
    env = {**step, **job, "SLURM_STEP_NODELIST": "10.[7-8].0.[1,3-4],10.7.0.2"}
    hosts = enumerate(network.two_hosts())
    check([spawn(two_groups, host=h, env={**env, "SLURM_PROCID": str(r)}) for r, h in hosts])


def test_slurms_variables_on_one_host_need_no_name_of_it(network, spawn):
    env = {"SLURM_JOB_ID": "82", "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "node17"}
    host = network.host()
    check([spawn(two_groups, host=host, env={**env, "SLURM_PROCID": r}) for r in "01"])


@pytest.mark.parametrize(
    ("rank", "others"),
    [
        ("RANK", {"WORLD_SIZE": " 3 ", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "3", "PMIX_NAMESPACE": "7"}),
        ("PMI_RANK", {"PMI_SIZE": "3", "MPI_LOCALNRANKS": "1"}),
        ("SLURM_PROCID", {"SLURM_NTASKS": "3"}),
    ],
)
def test_ranks_of_any_launcher_meet_at_towline_store(spawn, rank, others):
    with towline.serve_store() as store:
        env = {**others, "TOWLINE_STORE": store.url}
        check([spawn(two_groups, env={**env, rank: number}) for number in "012"])


def test_mpichs_pmi_port_gives_the_ranks_of_one_host(spawn):
    with towline.serve_store() as store:
        env = {"MPI_LOCALNRANKS": "3", "TOWLINE_STORE": store.url}
        ids = [{"PMI_ID": number, "MPI_LOCALRANKID": number} for number in "012"]
        check([spawn(two_groups, env={**env, **own}) for own in ids])


def test_lone_rank_needs_no_store(spawn):
    check([spawn(two_groups, env={"RANK": "0", "WORLD_SIZE": "1"})])


def test_ranks_of_one_host_listen_only_on_loopback(network, spawn, tmp_path):
    def ports(parent):
        with towline.Group.from_env() as group:
            group.barrier().wait()
            return [address.is_loopback for address, _ in listening()]

    host, _ = network.two_hosts()
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TOWLINE_STORE": tmp_path.as_uri()}
    for child in [spawn(ports, host=host, env={**env, "RANK": rank}) for rank in "01"]:
        assert set(child.join()) == {True}


def test_rank_that_never_comes_is_named(monkeypatch, tmp_path):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "TOWLINE_STORE": tmp_path.as_uri()}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(towline.Timeout, match="rank 1"):
        towline.Group.from_env(timeout=0.2)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({}, "no launcher .* `towline run -n 2"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, "no launcher .* srun"),
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK is 'one', and must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, and must be less than WORLD_SIZE, 2"),
        ({"RANK": "0", "WORLD_SIZE": "4294967298"}, "a group has 1 to 65536 ranks"),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, "-x MASTER_ADDR=HOST"),
    ],
)
def test_missing_or_wrong_variable_is_named(monkeypatch, env, said):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=said):
        towline.Group.from_env()
