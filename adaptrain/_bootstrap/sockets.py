"""Waiting on a non-blocking socket, and bounding the wait."""

import asyncio
import socket

# A length that is only claimed costs no more memory than this.
_PIECE_BYTES = 1 << 18


async def receive_exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        wanted = min(count - len(received), _PIECE_BYTES)
        piece = await asyncio.get_running_loop().sock_recv(connection, wanted)
        if not piece:
            raise ConnectionResetError("the connection was closed")
        received += piece
    return bytes(received)


async def readable(connection: socket.socket) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    descriptor = connection.fileno()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)


def limit_silence(connection: socket.socket, seconds: float) -> None:
    """Has the kernel fail a TCP connection whose other end is that long silent. 0 ends that."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, bool(seconds))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
    if seconds:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
