"""examples/kv_cache gives the tokens of a single process.

One child imports transformers and loads the model, which takes seconds. The workers fork from it.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from harness import eventually, require_modules

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/kv_cache"
PROMPTS = [
    "The lighthouse keeper had lived on the island for forty years, and in all that time he had "
    "never seen a ship like the one that came out of the fog on the morning of the storm. It was",
    "Marie Curie was born in Warsaw and later moved to Paris, where she studied physics and then",
]
TOKENS = 8
PR_SET_PDEATHSIG = 1


def fork(main, arguments, **streams):
    def run():
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        vars(sys).update(streams)
        main(arguments)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def pipe():
    reading, writing = os.pipe()
    return open(reading), open(writing, "w", buffering=1)


def run_workers(prefill, decode, folder):
    """The decoder's answers, and what it said of its pulls."""
    folder.mkdir()
    store, log = (folder / "store").as_uri(), folder / "log"
    (stdin, prompts), (answers, stdout) = pipe(), pipe()
    with log.open("w", buffering=1) as stderr, stdin, stdout:
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        decoder = fork(decode.main, [store, f"--tokens={TOKENS}"], **streams)

    def ask(prompt):
        print(prompt, file=prompts)
        return json.loads(answers.readline())

    # With four pages, the second prompt gets those of the first, in another order.
    first = fork(prefill.main, [store, "--pages=4"])
    results = [ask(PROMPTS[0]), ask(PROMPTS[1]), ask("too long " * 40)]
    first.kill(), first.join()

    # The next worker dies with the request in hand.
    def dying(arguments):
        prefill.Prefill.fill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        prefill.main(arguments)

    second = fork(dying, [store])
    print(PROMPTS[0], file=prompts)
    second.join()
    eventually(lambda: "waiting for another" in log.read_text())
    third = fork(prefill.main, [store, "--pages=7"])
    results.append(json.loads(answers.readline()))
    for process in third, decoder:
        process.kill(), process.join()
    return results, log.read_text()


def scenario(parent, folder):
    sys.path.insert(0, str(EXAMPLE))
    import common
    import decode
    import prefill

    tokenizer, model = common.load(common.MODEL)
    expected = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        expected.append(output[0, -TOKENS:].tolist())
    parent.tell(expected)
    for link in "shm", "tcp":
        os.environ["TOWLINE_TRANSPORTS"] = link
        parent.tell((link, *run_workers(prefill, decode, folder / link)))


@pytest.mark.timeout(300)  # The first run downloads the model.
def test_tokens_are_those_of_one_process_also_after_the_prefill_worker_is_killed(spawn, tmp_path):
    require_modules("torch", "transformers")
    one_thread = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # So that it can fork.
    child = spawn(scenario, tmp_path, env=one_thread)
    expected = child.hear()
    assert all(len(set(tokens)) > 4 for tokens in expected), "any cache might give such tokens"
    for _ in range(2):
        link, (first, second, refused, again), log = child.hear()
        assert [first["tokens"], second["tokens"], again["tokens"]] == [*expected, expected[0]]
        assert "raise --pages" in refused["error"]
        assert log.count("pulled 36 blocks") == 2
        assert log.count(f"over {link}") == 3
