"""Continues each line of its input, from keys and values that it pulls from the prefill worker."""

import argparse
import json
import sys
import time

import torch
from common import MODEL, PROMPT, PULLED, READY, cache_shape, load
from transformers import DynamicCache, PreTrainedModel

import towline


def pull(peer: towline.Peer, model: PreTrainedModel, tokens: list[int]) -> tuple[DynamicCache, int]:
    """The prompt's keys and values, and the token that follows it."""
    peer.send(json.dumps(tokens).encode(), tag=PROMPT).wait()
    reply = json.loads(bytes(peer.recv(tag=READY).wait().data))
    if "error" in reply:
        raise ValueError(reply["error"])
    pages, remote = reply["pages"], peer.region("kv").wait()

    # Each layer's keys, and its values, are one row of pages. Here the pages are in order.
    local = torch.empty(cache_shape(model.config, len(pages)), dtype=torch.float32)
    rows, block = 2 * len(local), local[0, 0, 0].nbytes
    blocks = [
        ((row * len(pages) + place) * block, row * (remote.size // rows) + page * block, block)
        for row in range(rows)
        for place, page in enumerate(pages)
    ]
    start = time.perf_counter()
    # The notification follows the last byte, and lets the owner use the pages again.
    remote.read(local, blocks=blocks, notify=b"", tag=PULLED).wait()
    took = f"{(time.perf_counter() - start) * 1e3:.1f} ms over {peer.transports[0][0]}"
    print(f"pulled {len(blocks)} blocks, {local.nbytes / 1e6:.1f} MB, in {took}", file=sys.stderr)

    cache = DynamicCache()
    for index, layer in enumerate(local.flatten(2, 3)[:, :, : len(tokens)].transpose(2, 3)):
        cache.update(layer[0][None], layer[1][None], index)
    return cache, reply["token"]


def generate(
    directory: towline.Directory, model: PreTrainedModel, tokens: list[int], count: int
) -> list[int]:
    """Up to `count` more tokens, each the likeliest."""
    room = model.config.max_position_embeddings - len(tokens)
    if room < 1:
        raise ValueError(f"the prompt has {len(tokens)} tokens, too many for the model")
    while True:
        try:
            cache, token = pull(directory.connect("prefill", timeout=None).wait(), model, tokens)
            break
        except towline.PeerLost as error:
            print(f"waiting for another prefill worker: {error}", file=sys.stderr)
    generated = [token]
    while len(generated) < min(count, room) and generated[-1] != model.config.eos_token_id:
        output = model(torch.tensor([generated[-1:]]), cache=cache, use_cache=True)
        generated.append(int(output.logits[0, -1].argmax()))
    return generated


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="where workers meet: file:///dir, tcp://host:port, redis://")
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=20, help="to generate (default: 20)")
    args = parser.parse_args(argv)
    tokenizer, model = load(args.model)
    with towline.Node() as node, node.join(args.store, scope="kv-cache") as directory:
        for prompt in filter(None, map(str.strip, sys.stdin)):
            try:
                tokens = generate(directory, model, tokenizer.encode(prompt), args.tokens)
                result = {"text": tokenizer.decode(tokens), "tokens": tokens}
            except ValueError as error:
                result = {"error": str(error)}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
