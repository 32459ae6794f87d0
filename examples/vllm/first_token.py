"""Measures the time to the first token of what serve.py serves, one request at a time."""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.request


def measure(url: str, tokens: int) -> tuple[float, float]:
    """Milliseconds in all, and those after the prefill worker had answered."""
    prompt = random.choices(range(100, 1000), k=tokens)  # No cache has seen it.
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "stream": True}).encode()
    request = urllib.request.Request(
        f"{url}/v1/completions", body, {"Content-Type": "application/json"}
    )
    began = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        event = reply.readline()
        took = (time.perf_counter() - began) * 1000
        timing = reply.headers["Server-Timing"]
    if b'"choices"' not in event or not timing:
        sys.exit(f"the request failed, or went without the prefill worker: {event.decode()}")
    return took, took - float(timing.partition("dur=")[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=1024, help="in each prompt")
    parser.add_argument("--requests", type=int, default=11)
    options = parser.parse_args()
    measure(options.url, options.tokens)  # The workers meet during the first request.
    times = [measure(options.url, options.tokens) for _ in range(options.requests)]
    for what, each in zip(["first token", "after prefill"], zip(*times, strict=True), strict=True):
        print(f"{what}: {statistics.median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})")


if __name__ == "__main__":
    main()
