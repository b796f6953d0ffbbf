"""How supervisors find the lead: by a socket with no port on one machine, and by TCP between machines."""

import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from harness.channel import Channel, readable
from harness.errors import Aborted

JOIN_TIMEOUT_S = 600

Address = str | tuple[str, int]  # a name in Linux's abstract namespace, which leaves no file behind; or host and port


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listen(address: Address) -> socket.socket:
    if isinstance(address, str):
        return socket.create_server(f"\0{address}", family=socket.AF_UNIX, backlog=1024)
    host, port = address
    try:
        # A machine's own name often resolves to loopback, which the others could not reach.
        return socket.create_server((host if host in ("127.0.0.1", "localhost") else "", port), backlog=1024)
    except OSError as error:
        raise Aborted(
            f"Rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}.\n"
            "Supervisors meet on the port after the runner's, so give the runner another --master_port."
        ) from error


def gather(listener: socket.socket, ranks: range, check: Callable[[], None]) -> list[Channel]:
    """The channels of these ranks, in order. `check` is called while waiting, and raises to give up."""
    joined: dict[int, Channel] = {}
    strangers: list[Channel] = []
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    while missing := [rank for rank in ranks if rank not in joined]:
        check()
        if time.monotonic() > deadline:
            raise Aborted(f"Rank {missing[0]} did not reach rank 0 within {JOIN_TIMEOUT_S} s.\nCheck that it started.")
        for source in readable([listener, *strangers], timeout=0.5):
            if source is listener:
                strangers.append(Channel(listener.accept()[0]))
                continue
            try:
                hellos = source.read()
                if not hellos and not source.closed:
                    continue
                rank = hellos[0]["rank"] if _is_ours(source.connection) else None
            except (ValueError, LookupError, TypeError):  # not a supervisor: a port scanner, say
                rank = None
            strangers.remove(source)
            if rank in missing and rank not in joined:
                joined[rank] = source
            else:
                source.close()
    for stranger in strangers:
        stranger.close()
    return [joined[rank] for rank in ranks]


def join(address: Address, rank: int, patience_s: float, check: Callable[[], None]) -> Channel:
    deadline = time.monotonic() + patience_s
    while True:
        try:
            connection = _connect(address)
        except OSError as error:
            check()
            if time.monotonic() > deadline:
                raise Aborted(f"Rank {rank} could not reach rank 0 at {address}: {error}.") from error
            time.sleep(0.1)
        else:
            channel = Channel(connection)
            channel.send("hello", rank=rank)
            return channel


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Have the kernel end a TCP connection whose other end has been out of reach for this long."""
    if connection.family == socket.AF_UNIX or sys.platform != "linux":
        return
    with suppress(OSError):  # it has ended already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, int(1000 * seconds)),
            (socket.TCP_NODELAY, 1),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def interface_of(connection: socket.socket) -> str:
    """The network interface that a connection uses. Left to itself, gloo goes by the host's name."""
    own = "127.0.0.1" if connection.family == socket.AF_UNIX else connection.getsockname()[0]
    return next(name for name, found in psutil.net_if_addrs().items() if any(one.address == own for one in found))


def _connect(address: Address) -> socket.socket:
    if not isinstance(address, str):
        connection = socket.create_connection(address, timeout=5)
        connection.settimeout(None)
        return connection
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{address}")
        if not _is_ours(connection):
            raise PermissionError("another user holds that name")
    except OSError:
        connection.close()
        raise
    return connection


def _is_ours(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so the peer's user is checked instead."""
    if connection.family != socket.AF_UNIX:
        return True
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()
