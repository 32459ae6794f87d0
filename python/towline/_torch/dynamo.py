"""Keeping torch.compile out of the backend.

Dynamo tries to compile every Python function that runs under a compiled one, also a function that
C++ calls, as DDP's reducer calls ours. torch.compiler.disable() would prevent that, but it imports
Dynamo, which takes seconds, and it slows each call. So the functions are marked directly.
"""

import inspect

import torch


def exclude(*classes: type) -> None:
    """Dynamo will neither compile nor inline the methods of these classes, or what they call."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # Before torch 2.7.
        return
    skip = frames._FrameAction.SKIP
    for cls in classes:
        for method in filter(inspect.isfunction, vars(cls).values()):
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            vars(method)["_torchdynamo_disable"] = True
