"""The one functional collective that torch does not pass on to a group written in Python.

torch.compile emits all_gather_into_tensor_out where it merges gathers. torch's kernel for it serves
all devices and looks for a backend in C++. A kernel for one device takes precedence over that.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


@functools.cache
def register(ours: type[Any]) -> object:
    """The kernels last as long as the result, which the cache holds."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def gather(tensor: Tensor, size: int, name: Any, *, out: Tensor) -> Tensor:
        group: Any = c10d._resolve_process_group(name) if isinstance(name, str) else name
        if isinstance(group, ours):
            c10d._register_work(out, group.all_gather_single(out, tensor))
        else:
            operator._op_dk(
                torch._C.DispatchKey.CompositeExplicitAutograd, tensor, size, name, out=out
            )
        return out

    library: Any = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl(operator, gather, device)
    return library
