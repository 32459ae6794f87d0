"""A TCP proxy on loopback that records what passes, and alters it on request."""

import contextlib
import socket
import threading

UP, DOWN = "up", "down"  # From the caller, and to it.


class Wiretap:
    """`streams[connection, direction]` holds the bytes that came, with connections counted from 0.
    `alter(connection, direction, offset, data)` may change a bytearray before it goes on.
    """

    def __init__(self, listener):
        self.streams = {}
        self.alter = lambda connection, direction, offset, data: None
        self._target = listener.host, listener.port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = self._server.getsockname()
        self._sockets, self._pumps = [], []
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def flip(self, connection, direction, offset, bits=1):
        """Has those bits of one byte flipped, which comes after `offset` further bytes."""

        def alter(this_connection, this_direction, _, data):
            nonlocal offset
            if (this_connection, this_direction) == (connection, direction):
                if 0 <= offset < len(data):
                    data[offset] ^= bits
                offset -= len(data)

        self.alter = alter

    def captured(self):
        return b"".join(list(self.streams.values()))

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for pump in self._pumps:
            pump.join()
        for end in self._server, *self._sockets:
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = len(self._sockets) // 2
                self._sockets.append(near := self._server.accept()[0])
                self._sockets.append(far := socket.create_connection(self._target))
                for direction, source, sink in (UP, near, far), (DOWN, far, near):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.streams[connection, direction] = bytearray()
                    args = connection, direction, source, sink
                    self._pumps.append(threading.Thread(target=self._pump, args=args))
                    self._pumps[-1].start()

    def _pump(self, connection, direction, source, sink):
        stream = self.streams[connection, direction]
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 20)):
                offset = len(stream)
                stream += data
                self.alter(connection, direction, offset, data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
