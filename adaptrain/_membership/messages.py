"""What workers and the launcher say to each other, and how it travels.

worker   -> launcher   hello      first, with its failure timeout. Then it opens its lifeline.
launcher -> worker     welcome    whether the job has begun, and the worker's probable seat
worker   -> launcher   arrive     at a meeting, with a report for the others
launcher -> worker     answer     who goes on, in the order of their ranks, their reports, and who
                                  has left of its own accord
worker   -> launcher   dialled    all lower ranks, apart from those that it cannot reach
launcher -> worker     go         all are wired, and an epoch begins; or
                       again      they are not, so all arrive again

launcher -> worker     beat       while the worker waits for one of those
                       change     a regrouping would add or remove workers
                       dismissed, excluded
worker   -> launcher   leave      it has shut down, so a recovery need not wait for it
                       blame      in a fixed job, the only message: these ranks are silent
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

from adaptrain._bootstrap.framing import (
    Check,
    is_flag,
    is_integer,
    is_seconds,
    is_text,
    list_of,
    mapping_of,
    receive_message,
    record_of,
    send_message,
)

Message = dict[str, Any]

# Silence is counted in the observer's own ticks, so one that was suspended blames nobody.
LONGEST_TICK_SECONDS = 0.1

NO_CHANGE, REMOVALS, ADDITIONS = range(3)

_REQUESTS: dict[str, dict[str, Check]] = {
    "hello": {"failure_timeout": lambda value: is_seconds(value) and value > 0},
    "arrive": {
        "terms": record_of(shared=mapping_of(is_text), stand_ins=mapping_of(is_text)),
        "silent": list_of(is_integer),
        "has_state": is_flag,
        "is_recovering": is_flag,
        "report": mapping_of(lambda _: True),
    },
    "dialled": {"round": is_integer, "unreachable": list_of(is_integer), "cause": is_text},
    "leave": {},
    "blame": {"reason": is_text, "silent": list_of(is_integer)},
}


async def receive_request(connection: socket.socket, *kinds: str) -> Message:
    """A worker's next message. Raises ConnectionError unless it is a good one of these kinds."""
    shapes = {kind: record_of(kind=is_text, **_REQUESTS[kind]) for kind in kinds}

    def is_expected(value: Any) -> bool:
        return (
            isinstance(value, dict) and value.get("kind") in kinds and shapes[value["kind"]](value)
        )

    request: Message = await receive_message(connection, is_expected)
    return request


class Outbox:
    """Sends messages whole and in order, without making anyone wait for a slow reader."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # It may be idle for days, and a firewall that forgot it would cost the job its workers.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self._connection = connection
        self._queue: asyncio.Queue[Message] = asyncio.Queue()
        self._sender = asyncio.create_task(self._send())
        self.post: Callable[[Message], None] = self._queue.put_nowait

    def is_empty(self) -> bool:
        return self._queue.empty()

    async def close(self, seconds: float) -> None:
        """Gives what has been posted that long to leave. The connection stays open."""
        flushed = asyncio.create_task(self._queue.join())
        try:
            await asyncio.wait([flushed], timeout=seconds)
        finally:
            await cancel(flushed, self._sender)

    async def _send(self) -> None:
        while True:
            message = await self._queue.get()
            with contextlib.suppress(OSError):  # Whoever reads from it reports its loss.
                await send_message(self._connection, message)
            self._queue.task_done()


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Returns once they have ended, so that their sockets may be closed."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
