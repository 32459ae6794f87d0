"""Sends each request first to the prefill worker, and then to the decode worker.

The prefill worker's answer says where it keeps the prompt's keys and values. The decode worker
reads them from there through vLLM's NixlConnector, so they never pass through this proxy.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

GENERATING = ("/v1/completions", "/v1/chat/completions")


def new_session() -> aiohttp.ClientSession:
    """A generation may take any time. A connection that a worker has closed is never reused."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


def headers_of(request: web.Request) -> dict[str, str]:
    return {name: request.headers[name] for name in ["Authorization"] if name in request.headers}


@dataclass
class Proxy:
    session: aiohttp.ClientSession
    prefill_url: str
    decode_url: str
    prefill_timeout: float

    def application(self) -> web.Application:
        app = web.Application(client_max_size=64 << 20)
        app.add_routes([web.post(path, self.generate) for path in GENERATING])
        app.add_routes([web.get(path, self.forward) for path in ("/health", "/v1/models")])
        return app

    async def generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = {**await request.json()}
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the request's body must be a JSON object") from None
        began = time.perf_counter()
        body["kv_transfer_params"] = await self.prefill(request, body)
        timing = {"Server-Timing": f"prefill;dur={(time.perf_counter() - began) * 1000:.1f}"}
        return await self.forward(request, body, timing if body["kv_transfer_params"] else None)

    async def prefill(self, request: web.Request, body: dict[str, Any]) -> Any:
        """Gives None on any failure. The decode worker then computes the prompt, or refuses it."""
        lengths = ("max_completion_tokens", "min_tokens", "stream_options")
        one_token = {name: value for name, value in body.items() if name not in lengths}
        one_token |= {"max_tokens": 1, "stream": False}
        one_token["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
        url, headers = self.prefill_url + request.path, headers_of(request)
        try:
            async with (
                asyncio.timeout(self.prefill_timeout),
                self.session.post(url, json=one_token, headers=headers) as reply,
            ):
                reply.raise_for_status()
                return (await reply.json()).get("kv_transfer_params")
        except (aiohttp.ClientError, TimeoutError) as error:
            print(f"going on without the prefill worker: {str(error) or 'no answer'}", flush=True)
            return None

    async def forward(
        self, request: web.Request, body: Any = None, headers: dict[str, str] | None = None
    ) -> web.StreamResponse:
        url = self.decode_url + request.path
        try:
            reply = await self.session.request(
                request.method, url, json=body, headers=headers_of(request)
            )
        except aiohttp.ClientError as error:
            raise web.HTTPServiceUnavailable(text=f"the decode worker is down: {error}") from None
        async with reply:
            response = web.StreamResponse(status=reply.status, headers=headers)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response
