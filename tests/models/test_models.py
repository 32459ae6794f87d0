"""The models in tests/models hold, and each fails without any one of the steps that it lists."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import require

MODELS = Path(__file__).parent


@pytest.fixture(params=["agree", "doorbell", "progress", "offer", "copy"])
def model(request):
    require("spin", "-V")
    require("gcc", "--version")
    return MODELS / f"{request.param}.pml"


def verify(model, folder, switch="NOTHING_LEFT_OUT"):
    """Searches every state, or up to the first error, and gives the verifier's report."""

    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    folder.mkdir(exist_ok=True)
    shutil.copy(model, folder)
    run("spin", f"-D{switch}", "-a", model.name)
    run("gcc", "-w", "-DSAFETY", "-DNOFAIR", "-o", "pan", "pan.c")
    # Processes end by waiting for ever (-E); what must hold then, each model asserts itself.
    report = run("./pan", "-E", "-n", "-w20")
    assert not re.search("too small|out of memory|invalid array index", report), report
    return report


def test_model_holds_in_every_state(model, tmp_path):
    report = verify(model, tmp_path)
    assert "errors: 0" in report, report
    assert "not completed" not in report, report


@pytest.mark.timeout(180)
def test_model_fails_without_each_step(model, tmp_path):
    def holds_without(switch):
        return "assertion violated" not in verify(model, tmp_path / switch, switch)

    switches = sorted(set(re.findall(r"WITHOUT_\w+", model.read_text())))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        held = list(pool.map(holds_without, switches))
    assert switches
    assert [switch for switch, holds in zip(switches, held, strict=True) if holds] == []
