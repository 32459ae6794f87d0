"""examples/weight_sync: each replica has the loss of the trainer's version.

Its model here is one layer of distilgpt2, with only the tokens that the text needs.
"""

import re
import sys
from pathlib import Path

import pytest

from harness import require_modules

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/weight_sync"


def run_example(parent, folder):
    sys.path.insert(0, str(EXAMPLE))
    import common
    import main

    model, tokens = common.load()
    used, tokens = tokens.unique(return_inverse=True)
    del model.transformer.h[1:]
    model.transformer.wte.weight.data = model.transformer.wte.weight.data[used]
    common.load = lambda: (model, tokens)
    with open(folder / "output", "w") as sys.stdout:
        main.main()
    sys.stdout = sys.__stdout__
    parent.tell()


@pytest.mark.timeout(300)  # The first run downloads the model.
def test_replicas_follow_the_trainer_while_one_is_killed_and_one_joins(spawn, tmp_path):
    require_modules("torch", "transformers")
    one_thread = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # So that it can fork.
    spawn(run_example, tmp_path, env=one_thread).hear()
    output = (tmp_path / "output").read_text()
    print(output)
    rows = re.findall(r"(\w+) has version (\d), with a loss of ([\d.]+)", output)
    losses = {(name, int(version)): float(loss) for name, version, loss in rows}
    trained = [losses.pop(("trainer", version)) for version in (1, 2, 3)]
    assert trained[0] > trained[1] + 0.4 > trained[2] + 0.8
    assert set(losses) == {("split", 1), ("doomed", 1), ("split", 2), ("split", 3), ("late", 3)}
    for (_, version), loss in losses.items():
        assert loss == pytest.approx(trained[version - 1], abs=0.2)
