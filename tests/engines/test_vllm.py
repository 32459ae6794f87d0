"""examples/vllm gives a single engine's tokens, on towline as on NIXL, and outlives its prefill
worker."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import requests

import models
from harness import within

pytestmark = pytest.mark.timeout(1800)

SECONDS = 600  # For each step.
EXAMPLE = Path(__file__).parents[2] / "examples/vllm"
PROXY, PREFILL, DECODE = (f"http://127.0.0.1:{port}" for port in (8000, 8001, 8003))
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# Without prefix caching, every request moves its prompt's cache anew.
OPTIONS = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=512",
    "--no-enable-prefix-caching",
]

# Each is longer than a block of 128 tokens.
PROMPTS = [
    " ".join(f"Barge {number} carries {number * 7} tons." for number in range(18)) + " Barge",
    "".join(f"def times_{number}(x):\n    return {number} * x\n\n" for number in range(12)),
]
TOKENS = 8


def eventually(condition):
    """Unlike the harness's, it asks seldom, since each request costs the server time."""
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {SECONDS} s"
        time.sleep(0.5)
    return value


def complete(url, prompt, tokens=TOKENS, **more):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    reply = requests.post(f"{url}/v1/completions", json=body | more, timeout=SECONDS)
    assert reply.ok, reply.text
    return reply.json()


def tokens_of(url, prompt, tokens=TOKENS, **more):
    return complete(url, prompt, tokens, **more)["choices"][0]["token_ids"]


def prefilled(prompt):
    """The first half of the proxy's work."""
    answer = complete(PREFILL, prompt, 1, kv_transfer_params={"do_remote_decode": True})
    return {"kv_transfer_params": answer["kv_transfer_params"]}


def counter(name):
    """Of the decode worker."""
    metrics = requests.get(f"{DECODE}/metrics", timeout=SECONDS).text
    return float(re.search(rf"^vllm:nixl_{name}\S* (\S+)", metrics, re.MULTILINE)[1])


class Server:
    def __init__(self, command, log, environment):
        self.log = log
        # `vllm serve` asks for the version of the package "vllm", and this build has another name.
        info = log.with_name("path") / "vllm.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version('vllm-cpu')}+cpu\n")
        path = os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))
        command = [*command, models.folder(models.LANGUAGE), *OPTIONS]
        with log.open("w") as output:
            self.process = psutil.Popen(
                command,
                env={**os.environ, **ENVIRONMENT, **environment, "PYTHONPATH": path},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def says(self, pattern, times=1):
        """Waits for that, and gives the last match."""

        def matches():
            assert self.process.poll() is None, self.log.read_text()
            return re.findall(pattern, self.log.read_text())[times - 1 :]

        return eventually(matches)[-1]

    def worker(self, name, life=1):
        """The process group of a `vllm serve`."""
        return int(self.says(rf"{name} is ready, as process (\d+)", life))

    def has_loaded_nixl(self):
        return any(
            re.search(r"/nixl_cu\d+/_bindings", Path(f"/proc/{process.pid}/maps").read_text())
            for process in self.process.children(recursive=True)
        )

    def stop(self):
        """Gives the processes that had to be killed."""
        if self.process.poll() is not None:
            return []
        everyone = [self.process, *self.process.children(recursive=True)]
        self.process.terminate()
        _, left = psutil.wait_procs(everyone, timeout=40)
        left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
        return left


@contextlib.contextmanager
def started(command, folder, **environment):
    server = Server(command, folder / "output", environment)
    try:
        yield server
    finally:
        left = server.stop()
    assert not left


@contextlib.contextmanager
def example(library, route, folder):
    prefix = [sys.executable, "-m", "towline", "compat", "--"] if library == "towline" else []
    command = [*prefix, sys.executable, EXAMPLE / "serve.py"]
    with started(command, folder, UCX_TLS=route, UCX_NET_DEVICES="lo") as server:
        server.says("serving on")
        yield server


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The tokens of a single engine, for each prompt."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "--host=127.0.0.1"]
    with started(command, tmp_path_factory.mktemp("single")) as server:
        server.says("Application startup complete")
        found = [tokens_of(PROXY, prompt) for prompt in PROMPTS]
    assert len(set(map(tuple, found))) == len(PROMPTS)
    return found


def check_requests(expected):
    """They give a single engine's tokens, out of a cache that was read from the prefill worker."""
    reads, failures = counter("bytes_transferred_count"), counter("num_failed_transfers_total")
    assert [tokens_of(PROXY, prompt) for prompt in PROMPTS] == expected
    assert counter("bytes_transferred_count") == reads + len(PROMPTS)
    assert counter("num_failed_transfers_total") == failures


@pytest.mark.parametrize("library", ["towline", "nixl"])
def test_split_engines_give_a_single_engines_tokens(library, expected, tmp_path):
    with example(library, "all", tmp_path) as server:
        check_requests(expected)
        assert server.has_loaded_nixl() == (library == "nixl")
        command = [sys.executable, EXAMPLE / "first_token.py", "--tokens=200", "--requests=1"]
        assert re.match(r"first token: \d+ ms", subprocess.check_output(command, text=True))


def test_requests_end_while_the_prefill_worker_is_frozen_or_dead(expected, tmp_path):
    """Over TCP, since on one host the cache of a frozen process can still be read."""
    prompt, first = PROMPTS[0], expected[0][:1]
    with example("towline", "tcp", tmp_path) as server:
        check_requests(expected)
        for life, fate in [(1, signal.SIGSTOP), (2, signal.SIGKILL)]:
            failures, place = counter("num_failed_transfers_total"), prefilled(prompt)
            os.killpg(worker := server.worker("prefill"), fate)
            with within(15):
                assert tokens_of(DECODE, prompt, 1, **place) == first
            assert counter("num_failed_transfers_total") > failures
            with within(15):
                assert tokens_of(PROXY, prompt, 1) == first
            if fate == signal.SIGSTOP:
                os.killpg(worker, signal.SIGCONT)
            server.worker("prefill", life)
            check_requests(expected)
