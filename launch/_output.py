"""Carries the ranks' output to the launcher: in whole lines, yet live.

It has its own connection, so that news of a failure never queues behind it.
"""

import asyncio
import contextlib
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import IO

from adaptrain._bootstrap.handshake import receive_exactly

STDOUT, STDERR = 1, 2
_HEADER = struct.Struct("!IBI")
_PIECE_BYTES = 1 << 16
# A line is held until it has this many bytes.
_LINE_BYTES = 16 * _PIECE_BYTES
# More than a held line and one more piece, which is the most that read_pieces() gives.
_MOST_FRAME_BYTES = 2 * _LINE_BYTES
# How long the start of a line waits for its end. A progress bar or a prompt has none.
_LINE_SECONDS = 0.1


async def read_pieces(pipe: IO[bytes]) -> AsyncIterator[bytes]:
    """What is written to ``pipe``, cut at the ends of lines wherever they come in time."""
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    held, due = b"", 0.0
    reading = asyncio.ensure_future(reader.read(_PIECE_BYTES))
    while True:
        await asyncio.wait([reading], timeout=max(0, due - loop.time()) if held else None)
        if not reading.done():
            cut = len(held)
        elif data := reading.result():
            reading = asyncio.ensure_future(reader.read(_PIECE_BYTES))
            begins_line = not held or b"\n" in data
            held += data
            overdue = not begins_line and (loop.time() > due or len(held) > _LINE_BYTES)
            cut = len(held) if overdue else held.rfind(b"\n") + 1
            if begins_line and not cut:
                due = loop.time() + _LINE_SECONDS
        else:
            break
        if cut:
            yield held[:cut]
            held, due = held[cut:], loop.time() + _LINE_SECONDS
    if held:
        yield held


class OutputSender:
    """A supervisor's side."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._turn = asyncio.Lock()

    async def forward(self, pipe: IO[bytes], rank: int, stream: int) -> None:
        async for piece in read_pieces(pipe):
            frame = _HEADER.pack(rank, stream, len(piece)) + piece
            async with self._turn:
                # With the launcher gone the pipe is still drained, so that the rank can finish.
                with contextlib.suppress(OSError):
                    await asyncio.get_running_loop().sock_sendall(self._connection, frame)


async def receive_output(
    connection: socket.socket, show: Callable[[int, int, bytes], Awaitable[None]]
) -> None:
    """The launcher's side. ``show`` gets the rank, the stream and the bytes."""
    with connection, contextlib.suppress(OSError):
        while True:
            rank, stream, length = _HEADER.unpack(await receive_exactly(connection, _HEADER.size))
            if stream not in (STDOUT, STDERR) or length > _MOST_FRAME_BYTES:
                print(
                    "adaptrun: some ranks' output is no longer shown, since it came in a malformed "
                    f"frame (stream {stream}, {length} bytes).",
                    file=sys.stderr,
                )
                return
            await show(rank, stream, await receive_exactly(connection, length))
