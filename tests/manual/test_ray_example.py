"""examples/ray_weights, under a real Ray, on a host that has only loopback."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import require_modules

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/ray_weights/main.py"


def test_replicas_answer_as_their_trainer_does_after_each_pull(network):
    require_modules("ray")
    with tempfile.TemporaryDirectory() as home:  # Short, since Ray's sockets lie below it.
        # Without this file Ray asks the clouds' metadata services, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, on Linux too.
        }
        command = [*network.host().prefix, sys.executable, EXAMPLE]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"25 MB in [\d.]+ ms over shm", done.stdout)) == 6
    answers = [set(line.split()) for line in re.findall(r"answers (.*)", done.stdout)]
    assert [len(of_step) for of_step in answers] == [1, 1, 1]
    assert len(set.union(*answers)) == 3
