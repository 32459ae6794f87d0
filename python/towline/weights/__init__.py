"""Publishes a sharded model, and pulls it into any number of replicas.

    publisher = weights.Publisher(node.join(url), "policy", rank=rank, size=size)
    publisher.publish(model.state_dict(), version=step).wait()

    subscriber = weights.Subscriber(node.join(url), "policy")
    version = subscriber.pull(model.state_dict(), after=version).wait()

A state maps names to torch tensors, DTensors, NumPy arrays or Shards.
"""

from towline.weights._publisher import Publisher
from towline.weights._state import Shard
from towline.weights._subscriber import Subscriber, TensorInfo

__all__ = ["Publisher", "Shard", "Subscriber", "TensorInfo"]
