"""Messages to and from the launcher: a length, and that many bytes of JSON."""

import asyncio
import json
import socket
import struct
from collections.abc import Callable
from typing import Any

from adaptrain._bootstrap.sockets import receive_exactly

MOST_BYTES = 64 << 20
MOST_LEVELS = 32
# The launcher wraps requests up and passes them on, and the result must still be within limits.
MOST_REQUEST_BYTES = 4 << 20
MOST_REQUEST_LEVELS = 16

_LENGTH = struct.Struct("!I")

Check = Callable[[Any], bool]


async def send_message(connection: socket.socket, message: object) -> None:
    body = json.dumps(message).encode()
    await asyncio.get_running_loop().sock_sendall(connection, _LENGTH.pack(len(body)) + body)


async def receive_message(connection: socket.socket, request: Check | None = None) -> Any:
    """Raises ConnectionError for anything but a good message. The connection is then useless.

    ``request`` is the shape that a request must have, and brings the tighter limits.
    """
    most_bytes = MOST_REQUEST_BYTES if request else MOST_BYTES
    most_levels = MOST_REQUEST_LEVELS if request else MOST_LEVELS
    (length,) = _LENGTH.unpack(await receive_exactly(connection, _LENGTH.size))
    if length > most_bytes:
        raise ConnectionError(f"a message has {length} bytes, but the limit is {most_bytes}")
    try:
        message = json.loads(await receive_exactly(connection, length))
    except (ValueError, RecursionError):
        raise ConnectionError("a message is not valid JSON") from None
    if _nests_deeper(message, most_levels):
        raise ConnectionError(f"a message is nested more than {most_levels} deep")
    if request and not request(message):
        raise ConnectionError("a message has the wrong shape")
    return message


def _nests_deeper(message: object, levels: int) -> bool:
    layer = [message]
    for _ in range(levels):
        layer = [
            inner
            for outer in layer
            if isinstance(outer, list | dict)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return bool(layer)


def is_flag(value: object) -> bool:
    return isinstance(value, bool)


def is_integer(value: object) -> bool:
    return type(value) is int


def is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1e9


def is_text(value: object) -> bool:
    return isinstance(value, str)


def list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def mapping_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def record_of(**fields: Check) -> Check:
    return lambda value: (
        isinstance(value, dict)
        and value.keys() == fields.keys()
        and all(check(value[name]) for name, check in fields.items())
    )
