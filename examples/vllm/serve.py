"""Serves a model with two vLLM processes, one for prefill and one for decode, behind a proxy.

Arguments that this program does not know go to both `vllm serve` commands.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys

import aiohttp
import proxy
from aiohttp import web

HOST = "127.0.0.1"


class Worker:
    """One `vllm serve`, with the processes that it starts. It uses `port` and the port after it."""

    def __init__(self, name: str, port: int, gpus: str | None, arguments: list[str]) -> None:
        self.name, self.url = name, f"http://{HOST}:{port}"
        connector = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if name == "prefill" else "kv_consumer",
            # If the cache cannot be read, the decode worker computes it, and the request succeeds.
            "kv_load_failure_policy": "recompute",
        }
        self.command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
        self.command += ["--host", HOST, "--port", str(port)]
        self.command += ["--kv-transfer-config", json.dumps(connector)]
        self.environment = {
            **os.environ,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1),
            **({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}),
        }
        self.has_served = asyncio.Event()

    async def keep_running(self, session: aiohttp.ClientSession) -> None:
        """Starts it again whenever it dies. Returns if it dies before it has served."""
        while True:
            process = await asyncio.create_subprocess_exec(
                *self.command, env=self.environment, process_group=0
            )
            try:
                if not await self._becomes_ready(process, session):
                    return
                print(f"{self.name} is ready, as process {process.pid}", flush=True)
                self.has_served.set()
                await process.wait()
                print(f"{self.name} ended with status {process.returncode}", flush=True)
            finally:
                await _stop(process)

    async def _becomes_ready(
        self, process: asyncio.subprocess.Process, session: aiohttp.ClientSession
    ) -> bool:
        while process.returncode is None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(5), session.get(f"{self.url}/health") as reply:
                    if reply.ok:
                        return True
            await asyncio.sleep(0.5)
        return False


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError, TimeoutError):
        process.terminate()
        await asyncio.wait_for(process.wait(), 10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()


async def serve(options: argparse.Namespace, arguments: list[str]) -> str | None:
    """Gives the reason if it fails."""
    prefill = Worker("prefill", options.port + 1, options.prefill_gpus, arguments)
    decode = Worker("decode", options.port + 3, options.decode_gpus, arguments)
    interrupted = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)

    async def announce() -> None:
        await prefill.has_served.wait()
        await decode.has_served.wait()
        print(f"serving on http://{HOST}:{options.port}", flush=True)
        await asyncio.Future()

    async with proxy.new_session() as session:
        app = proxy.Proxy(session, prefill.url, decode.url, options.prefill_timeout).application()
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, options.port).start()
        except OSError as error:
            return f"{error.strerror}: choose another --port"
        jobs = prefill.keep_running(session), decode.keep_running(session), announce()
        tasks = [asyncio.create_task(job) for job in (*jobs, interrupted.wait())]
        ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await runner.cleanup()
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        ended.pop().result()
    return None if interrupted.is_set() else "a worker did not start: its output says why"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000, help="the workers take the next four")
    parser.add_argument("--prefill-gpus", help="CUDA_VISIBLE_DEVICES for the prefill worker")
    parser.add_argument("--decode-gpus", help="the same for the decode worker")
    parser.add_argument(
        "--prefill-timeout",
        type=float,
        default=10,
        help="seconds after which the decode worker takes the prompt itself",
    )
    options, arguments = parser.parse_known_args()
    sys.exit(asyncio.run(serve(options, [options.model, *arguments])))


if __name__ == "__main__":
    main()
