"""examples/ray_weights, under a real Ray, on a host that has only loopback."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import require_modules
from harness.ray_cluster import settings_for_ray

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/ray_weights/main.py"


@pytest.mark.timeout(240)
def test_replicas_answer_as_their_trainer_does_after_each_step(network):
    require_modules("ray", "torch")
    with tempfile.TemporaryDirectory() as home:
        settings = settings_for_ray(home)
        command = [*network.host().prefix, sys.executable, EXAMPLE]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"moved 50 MB in [\d.]+ ms", done.stdout)) == 3
    answers = [set(line.split()) for line in re.findall(r"answers (.*)", done.stdout)]
    assert [len(of_step) for of_step in answers] == [1, 1, 1]
    assert len(set.union(*answers)) == 3
