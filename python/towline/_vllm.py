"""vLLM's plugin: it makes the weight-transfer backend "towline" known, and imports nothing more."""

import contextlib

_MODULE = "towline.weights.vllm"


def register() -> None:
    """vLLM calls this in each of its processes, and may do so more than once."""
    try:
        from vllm.distributed.weight_transfer.factory import (
            WeightTransferEngineFactory,
            WeightTransferTrainerFactory,
        )
    except ImportError:  # An older vLLM must still start.
        return
    with contextlib.suppress(ValueError):
        WeightTransferEngineFactory.register_engine("towline", _MODULE, "WorkerEngine")
    with contextlib.suppress(ValueError):
        WeightTransferTrainerFactory.register_engine("towline", _MODULE, "TrainerEngine")
