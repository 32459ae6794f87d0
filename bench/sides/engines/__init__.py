"""An engine that starts its own processes, with or without towline. There is one rank. The works:

transpose  Dask sums x + x.T, where x has `size` bytes and is already spread over two workers.
swap       Each of those workers fetches the other's half of x, and does nothing with it.
warm_swap  The same, just after the client has touched and freed more memory than that needs.
weights    One Ray actor gives another `size` bytes of weights.

BENCH_CARRIER says what moves the bytes. No process is pinned to one of the two cores.
"""

import os

CARRIER = os.environ.get("BENCH_CARRIER", "")
