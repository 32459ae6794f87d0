"""vLLM's weight-transfer backend "towline": the trainer's half, and the inference worker's."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import torch
from vllm.distributed.weight_transfer import base

import towline
from towline import _vllm
from towline.weights import Publisher, Subscriber

__all__ = ["ShardSource", "TrainerEngine", "TrainerInitInfo", "WorkerEngine"]

_vllm.register()


@dataclasses.dataclass
class WorkerInitInfo(base.WeightTransferInitInfo):
    store: str
    name: str = "policy"
    delta: bool = False
    timeout: float | None = 600.0


@dataclasses.dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int | None = None
    """The least that will do."""


class WorkerEngine(base.WeightTransferEngine):
    """Pulls a whole version into host memory, and only then has vLLM load it.

    So a pull that fails leaves the model as it was. The copy is kept, for deltas and for other
    workers to read.
    """

    init_info_cls = WorkerInitInfo
    update_info_cls = UpdateInfo

    _node: towline.Node | None = None

    def init_transfer_engine(self, init_info: WorkerInitInfo) -> None:
        self.shutdown()
        node = towline.Node()
        self._subscriber = Subscriber(node.join(init_info.store), init_info.name)
        self._node, self._info = node, init_info

    def start_weight_update(self) -> None:
        """receive_weights() does all of an update."""

    def finish_weight_update(self) -> None:
        """receive_weights() does all of an update."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if not self._node:
            raise RuntimeError("call init_weight_transfer_engine() first, with the store's URL")
        after = None if update_info.version is None else update_info.version - 1
        subscriber, timeout = self._subscriber, self._info.timeout
        subscriber.pull({}, after=after, timeout=timeout).wait()  # Its names may be new.
        self._state = {
            name: self._buffer(name, shape, getattr(torch, dtype))
            for name, (shape, dtype) in subscriber.manifest(timeout=timeout).wait().items()
        }
        subscriber.pull(self._state, after=after, delta=self._info.delta, timeout=timeout).wait()
        self._load()

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        old = self._state.get(name)
        if old is not None and (old.shape, old.dtype) == (shape, dtype):
            return old
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _load(self) -> None:
        from vllm.model_executor.model_loader import mtp_validation, reload

        reload.initialize_layerwise_reload(self.model)
        try:
            with mtp_validation.disable_mtp_completeness_check():
                self.model.load_weights(iter(self._state.items()))
        finally:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        if self.device.type == "cpu":
            self._repack_tied_heads()

    def _repack_tied_heads(self) -> None:
        """On the CPU a head computes with a packed copy of its weight, which a reload skips if the
        weight is the embedding's."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        heads = [layer for layer in self.model.modules() if isinstance(layer, ParallelLMHead)]
        others = [layer for layer in self.model.modules() if layer not in heads]
        shared = {id(weight) for layer in others for weight in layer.parameters(recurse=False)}
        for head in heads:
            if id(getattr(head, "weight", None)) in shared:
                head.quant_method.process_weights_after_loading(head)

    def shutdown(self) -> None:
        self._state = {}
        if node := self._node:
            self._node = None
            self._subscriber.close().wait()
            node.close(abort=True).wait()


@dataclasses.dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """`store` is the URL of one that the trainer and the workers can reach. `rank`, `size`, `keep`,
    `delta`, `timeout` and `device` are as in towline.weights."""

    backend: ClassVar[str] = "towline"

    store: str
    name: str = "policy"
    size: int = 1
    keep: int = 2
    delta: bool = False
    timeout: float | None = 600.0
    device: Literal["cpu", "cuda"] | None = None


class ShardSource(base.ModuleSource):
    """A module's parameters. TrainerEngine publishes each rank's own shards, and gathers none."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.module = module


class TrainerEngine(base.TrainerWeightTransferEngine):
    """Each rank publishes, and rank 0 then has the workers pull."""

    init_info_cls = TrainerInitInfo

    def __init__(self, init_info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=init_info.is_sender)
        self._info, self._version = init_info, 0
        self._node = towline.Node()
        self._publisher = Publisher(
            self._node.join(init_info.store),
            init_info.name,
            rank=init_info.rank,
            size=init_info.size,
            keep=init_info.keep,
            device=init_info.device,
        )

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        if source is None:
            raise ValueError("the backend 'towline' needs a source, such as ShardSource(model)")
        engine = cls(init_info, client, source)
        if engine.is_sender:
            names = [field.name for field in dataclasses.fields(WorkerInitInfo)]
            client.init_weight_transfer_engine({name: getattr(init_info, name) for name in names})
        return engine

    def send_weights(self) -> None:
        """The versions count from 1."""
        self._version += 1
        self._publisher.publish(dict(self._own_tensors()), version=self._version).wait()
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": self._version})
            self.client.finish_weight_update(str(self._version))

    def _own_tensors(self) -> Iterator[tuple[str, Any]]:
        if isinstance(self.source, ShardSource):
            yield from self.source.module.named_parameters()
            return
        # Where every rank gets every tensor, they take turns in keeping one.
        share = self._info.size if self.source.held_names() is None else 1
        for number, (name, tensor) in enumerate(self.source):
            if tensor is not None and number % share == self._info.rank % share:
                yield name, tensor

    def shutdown(self) -> None:
        self._publisher.close().wait()
        self._node.close(abort=True).wait()
