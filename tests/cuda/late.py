"""For calls that themselves wait for a stream, so that a test cannot release it afterwards."""

import contextlib
import threading

from gpu_kit import Stream, on_gpu


@contextlib.contextmanager
def filled_late(memory, array):
    """Gives a stream that fills `memory` a moment later. What does not wait sees the old bytes."""
    source = on_gpu(array)
    with Stream() as stream:
        stream.copy(memory, source)
        timer = threading.Timer(0.02, stream.release)
        timer.start()
        try:
            yield stream
        finally:
            timer.join()
