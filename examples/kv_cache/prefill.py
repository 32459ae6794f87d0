"""Runs prompts, and leaves their keys and values in pages for decode workers to pull."""

import argparse
import asyncio
import contextlib
import json
import math

import torch
from common import MODEL, PAGE_TOKENS, PROMPT, PULLED, READY, cache_shape, load

import towline


class Prefill:
    def __init__(self, node: towline.Node, model_name: str, pages: int) -> None:
        _, self.model = load(model_name)
        shape = cache_shape(self.model.config, pages)
        memory = node.allocate(math.prod(shape) * torch.float32.itemsize)
        self.cache = torch.frombuffer(memory, dtype=torch.float32).view(shape)
        self.free = list(range(pages))
        node.expose("kv", self.cache)

    def fill(self, tokens: list[int], pages: list[int]) -> int:
        """Runs the prompt into those pages, and gives the token that follows it."""
        output = self.model(torch.tensor([tokens]), use_cache=True, logits_to_keep=1)
        position = torch.arange(len(tokens))
        page, slot = torch.tensor(pages)[position // PAGE_TOKENS], position % PAGE_TOKENS
        for paged, layer in zip(self.cache, output.cache.layers, strict=True):
            paged[0, page, slot] = layer.keys[0].transpose(0, 1)
            paged[1, page, slot] = layer.values[0].transpose(0, 1)
        return int(output.logits[0, -1].argmax())

    async def answer(self, peer: towline.Peer, tokens: list[int]) -> None:
        needed = math.ceil(len(tokens) / PAGE_TOKENS)
        if needed > len(self.free):
            error = f"the prompt needs {needed} pages, and {len(self.free)} are free: raise --pages"
            await peer.send(json.dumps({"error": error}).encode(), tag=READY)
            return
        pages = [self.free.pop() for _ in range(needed)]
        try:
            # This blocks the loop. Other decoders' reads go on all the same.
            reply = {"pages": pages, "token": self.fill(tokens, pages)}
            await peer.send(json.dumps(reply).encode(), tag=READY)
            await peer.recv(tag=PULLED)
        finally:
            self.free += pages

    async def attend(self, peer: towline.Peer) -> None:
        with contextlib.suppress(towline.PeerLost):
            async with peer:
                while True:
                    request = await peer.recv(tag=PROMPT)
                    await self.answer(peer, json.loads(bytes(request.data)))


async def serve(args: argparse.Namespace) -> None:
    async with towline.Node() as node, asyncio.TaskGroup() as tasks:
        prefill = Prefill(node, args.model, args.pages)
        node.join(args.store, scope="kv-cache", name="prefill")
        while True:
            tasks.create_task(prefill.attend(await node.accept()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="where workers meet: file:///dir, tcp://host:port, redis://")
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--pages", type=int, default=128, help="in the cache (default: 128)")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
