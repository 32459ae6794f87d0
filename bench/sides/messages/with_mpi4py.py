"""mpi4py, with the calls that take buffers."""

from typing import Any

from mpi4py import MPI

from sides.common import Channel, main
from sides.job import Job
from sides.messages import MessageSide

WORLD = MPI.COMM_WORLD


class Blocking(MessageSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        # Naming the type saves mpi4py about a tenth of a small message's time.
        self.typed_outs = [(out, MPI.BYTE) for out in self.outs]
        self.typed_intos = [(into, MPI.BYTE) for into in self.intos]

    def pingpong(self, count: int) -> None:
        send, recv, out, into = WORLD.Send, WORLD.Recv, self.typed_outs[0], self.typed_intos[0]
        if self.rank == 0:
            for _ in range(count):
                send(out, 1)
                recv(into, 1, 0)
        else:
            for _ in range(count):
                recv(into, 0, 0)
                send(out, 0)

    def stream(self, count: int) -> None:
        send, recv, out, into = WORLD.Send, WORLD.Recv, self.typed_outs[0], self.typed_intos[0]
        if self.rank == 0:
            for _ in range(count):
                send(out, 1)
            recv(self.ack, 1, 0)
        else:
            for _ in range(count):
                recv(into, 0, 0)
            send(self.ack, 0)

    def window(self, count: int) -> None:
        send, recv, outs, intos = WORLD.Isend, WORLD.Irecv, self.typed_outs, self.typed_intos
        if self.rank == 0:
            for _ in range(count):
                MPI.Request.Waitall([send(out, 1) for out in outs])
                WORLD.Recv(self.ack, 1, 0)
        else:
            for _ in range(count):
                MPI.Request.Waitall([recv(into, 0, 0) for into in intos])
                WORLD.Send(self.ack, 0)

    def close(self) -> dict[str, Any]:
        MPI.Finalize()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
