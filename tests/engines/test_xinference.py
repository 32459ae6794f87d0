"""Xinference, with its default settings, gives the same answers on towline as on xoscar."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests

import models

pytestmark = pytest.mark.timeout(1800)

SECONDS = 600  # For each step. Every process of Xinference's imports torch.
URL = "http://127.0.0.1:9997"
TEXTS = ["A boat is towed up the river.", "A barge is pulled upstream.", "Seven is a prime."]
QUESTION = {"messages": [{"role": "user", "content": "Tell me about rivers."}], "temperature": 0}


def eventually(condition):
    """Unlike the harness's, it asks seldom, since each request costs the server time."""
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"still false after {SECONDS} s"
        time.sleep(1)


class Server:
    """`xinference-local`, and a client that has logged in as its first user."""

    def __init__(self, prefix, home):
        self.home, self.log = home, home / "output"
        self.http = requests.Session()
        self.http.headers["Connection"] = "close"  # The server resets one after a status of 500.
        command = [*prefix, Path(sys.executable).with_name("xinference-local"), "-H", "127.0.0.1"]
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                command,
                env={**os.environ, "XINFERENCE_HOME": str(home)},
                cwd=home,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def log_in(self):
        def is_up():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(requests.ConnectionError):
                return self.http.get(f"{URL}/v1/admin/setup/status", timeout=SECONDS).ok

        eventually(is_up)
        user = {"username": "admin", "password": secrets.token_hex(16)}
        token = re.search(r"(?i)setup token[^:]*:\s*(\S+)", self.log.read_text())[1]
        self.post("/v1/admin/setup", **user, setup_token=token)
        access = self.post("/token", **user).json()["access_token"]
        self.http.headers["Authorization"] = f"Bearer {access}"

    def post(self, path, **body):
        reply = self.http.post(URL + path, json=body, timeout=SECONDS, stream=True)
        assert reply.ok, reply.text
        return reply

    def launch(self, name, kind, engine, family, spec):
        spec = {"model_format": "pytorch", "quantization": "none", **spec}
        model = json.dumps({"version": 2, "model_name": name, "model_specs": [spec], **family})
        self.post(f"/v1/model_registrations/{kind}", model=model, persist=False)
        self.post(
            "/v1/models", model_uid=name, model_name=name, model_type=kind, model_engine=engine
        )

    def embed(self):
        data = self.post("/v1/embeddings", model="embedder", input=TEXTS).json()["data"]
        return np.array([item["embedding"] for item in data])

    def chat(self, tokens):
        """Yields each piece of text as it arrives. An error in the stream is a RuntimeError."""
        options = {"model": "talker", "stream": True, "max_tokens": tokens, **QUESTION}
        with self.post("/v1/chat/completions", **options) as reply:
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    texts = (choice["delta"].get("content") for choice in event["choices"])
                    yield from filter(None, texts)

    def process_of(self, name):
        """Xinference puts a model's name in the title of its process."""
        [process] = (
            child
            for child in self.process.children(recursive=True)
            if " ".join(child.cmdline()).startswith(f"Model: {name}")
        )
        return process

    def stop(self):
        """Gives the processes that had to be killed."""
        if self.process.poll() is not None:
            return []
        everyone = [self.process, *self.process.children(recursive=True)]
        self.process.terminate()
        _, left = psutil.wait_procs(everyone, timeout=90)
        left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
        return left


def once_recovered(ask):
    answers = []

    def answered():
        with contextlib.suppress(AssertionError, RuntimeError):
            answers.append(ask())
        return answers

    eventually(answered)
    return answers[0]


def use(server, seen):
    server.log_in()
    family = {"dimensions": 384, "max_tokens": 256, "language": ["en"]}
    spec = {"model_uri": models.folder(models.EMBEDDING)}
    server.launch("embedder", "embedding", "sentence_transformers", family, spec)
    seen.vectors = server.embed()

    folder = Path(models.folder(models.LANGUAGE))
    family = {
        "model_lang": ["en"],
        "model_ability": ["generate", "chat"],
        "model_family": "custom",
        "context_length": 2048,
        "chat_template": json.loads((folder / "tokenizer_config.json").read_text())[
            "chat_template"
        ],
        "stop_token_ids": [2],
        "stop": ["<|im_end|>"],
    }
    spec = {"model_uri": str(folder), "model_size_in_billions": "0_1"}
    server.launch("talker", "LLM", "transformers", family, spec)
    seen.pieces = list(server.chat(12))

    victim = server.process_of("talker")
    stream = server.chat(1000)
    next(stream)
    victim.send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError):
        list(stream)
    seen.pieces_after = once_recovered(lambda: list(server.chat(12)))
    seen.pids = victim.pid, server.process_of("talker").pid
    seen.vectors_after = server.embed()
    seen.log = server.log.read_text()


def observe(prefix, home):
    server, seen = Server(prefix, home), SimpleNamespace()
    try:
        use(server, seen)
    except BaseException:
        print(server.log.read_text()[-20000:])
        raise
    finally:
        seen.left = server.stop()
    return seen


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return observe([], tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    prefix = [sys.executable, "-m", "towline", "compat", "--"]
    return observe(prefix, tmp_path_factory.mktemp("ours"))


def test_one_server_runs_on_xoscar_and_the_other_on_the_layer(real, ours):
    for seen, package in (real, "xoscar"), (ours, "towline.compat.xoscar"):
        assert set(re.findall(r"(?m)^(\S+)\.errors\.ServerClosed:", seen.log)) == {package}


def test_embeddings_are_the_same(real, ours):
    assert real.vectors.shape == (len(TEXTS), 384)
    assert real.vectors[0] @ real.vectors[1] > real.vectors[0] @ real.vectors[2]
    np.testing.assert_allclose(ours.vectors, real.vectors, atol=1e-6)


def test_language_model_streams_the_same_pieces(real, ours):
    assert len(real.pieces) > 3
    assert ours.pieces == real.pieces


def test_servers_log_says_why_the_killed_model_died(ours):
    """Xinference keeps the text of an error from its clients."""
    report = rf"ServerClosed: .*\(pid {ours.pids[0]}\) got signal 9 \(SIGKILL.*\nIts last lines"
    assert re.search(report, ours.log)


def test_killed_model_comes_back_and_the_other_is_unharmed(real, ours):
    for seen in real, ours:
        assert seen.pids[0] != seen.pids[1]
        assert seen.pieces_after == real.pieces
        np.testing.assert_allclose(seen.vectors_after, real.vectors, atol=1e-6)


def test_server_stops_with_all_its_processes(ours):
    assert ours.left == []
