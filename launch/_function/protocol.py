"""What the caller and a rank say to each other, in parcels of any size.

caller -> rank     the caller's surroundings, as JSON
caller -> rank     the function and its arguments, pickled
rank   -> caller   the traceback, which is empty if the function returned
rank   -> caller   the result or the exception, pickled, or nothing if it was dismissed
caller -> rank     an empty parcel, once it has those
"""

import asyncio
import socket
import struct

from adaptrain._bootstrap.handshake import receive_exactly

CALLER_VARIABLE = "_ADAPTRAIN_CALLER"
_LENGTH = struct.Struct("!Q")
_PIECE_BYTES = 1 << 20


async def send_parcels(connection: socket.socket, *parcels: bytes) -> None:
    loop = asyncio.get_running_loop()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for parcel in parcels:
        await loop.sock_sendall(connection, _LENGTH.pack(len(parcel)))
        await loop.sock_sendall(connection, parcel)


async def receive_parcel(connection: socket.socket) -> bytearray:
    (length,) = _LENGTH.unpack(await receive_exactly(connection, _LENGTH.size))
    parcel = bytearray()
    while len(parcel) < length:
        parcel += await receive_exactly(connection, min(length - len(parcel), _PIECE_BYTES))
    return parcel
