"""JSON messages, one a line, over a socket. Supervisors, servers and workers all talk this way."""

import json
import selectors
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from harness.config import field_values

Message = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.closed = False
        self._partial = bytearray()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, event: str, **content: Any) -> None:
        """Send if the other end is there. If it is not, the next `read` says so."""
        try:
            self.connection.sendall(json.dumps({"event": event, **content}, default=field_values).encode() + b"\n")
        except OSError:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def read(self) -> list[Message]:
        """Wait for data, and return the messages that it completes. Sets `closed` at the end of the stream."""
        try:
            data = self.connection.recv(2**20)
        except OSError:
            data = b""
        self.closed = not data
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.closed = True
        self.connection.close()


def channel_pair() -> tuple[Channel, Channel]:
    near, far = socket.socketpair()
    return Channel(near), Channel(far)


def readable(sources: Iterable[Any], timeout: float | None = None) -> list[Any]:
    """Sleep until some of the sources have data, and return those."""
    with selectors.DefaultSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]
