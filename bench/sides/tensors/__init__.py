"""One Ray actor returns torch tensors, and another takes them as a method's argument. The work:

tensors  `size` bytes, as one tensor or as `blocks` views at random places in one of twice the size.

BENCH_CARRIER is the tensor transport, or "store" for Ray's store. There is one rank, and no process
is pinned to one of the two cores.
"""
