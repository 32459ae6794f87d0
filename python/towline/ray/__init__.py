"""A tensor transport for Ray.

towline.ray.register()

@ray.remote
class Trainer:
    @ray.method(tensor_transport="towline")
    def weights(self): ...
"""

__all__ = ["register"]


def register() -> None:
    """Adds the tensor transport "towline" to Ray. Calling it again does nothing.

    Call it before defining the actors' classes, in the process that makes the actors.
    """
    import contextlib

    import torch
    from ray.experimental import register_tensor_transport

    from towline.ray._transport import Transport

    with contextlib.suppress(ValueError):  # Ray itself registers it in the actors that use it.
        register_tensor_transport("towline", ["cpu", "cuda"], Transport, torch.Tensor)
