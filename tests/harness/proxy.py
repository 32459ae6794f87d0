"""A TCP proxy on loopback, which counts what passes."""

import contextlib
import socket
import threading


class Connection:
    def __init__(self, front, back):
        self.sockets = front, back
        self.passed = 0
        self.forgotten = False  # Its bytes vanish, as in a firewall that has lost track of it.

    def cut(self):
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if not self.forgotten:
                    self.passed += len(data)
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Proxy:
    """Leads each new connection to the port `target`, which a test may change."""

    def __init__(self, target=None):
        self.target, self.connections = target, []
        self._front = socket.create_server(("127.0.0.1", 0))
        self.port = self._front.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._front.accept()[0], socket.create_connection(("127.0.0.1", self.target))
                self.connections.append(connection := Connection(*ends))
                for source, sink in ends, ends[::-1]:
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._threads.append(
                        threading.Thread(target=connection.pump, args=(source, sink))
                    )
                    self._threads[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._front.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        for connection in self.connections:
            connection.cut()
        for thread in self._threads:
            thread.join()
        for end in self._front, *(end for each in self.connections for end in each.sockets):
            end.close()
