"""A worker's connections to the launcher. Coroutines run on one event loop."""

import asyncio
import contextlib
import socket
import time
from collections import deque

from adaptrain import _native
from adaptrain._bootstrap.framing import receive_message
from adaptrain._bootstrap.handshake import Channel
from adaptrain._bootstrap.rendezvous import Ticket
from adaptrain._errors import Excluded
from adaptrain._membership.messages import LONGEST_TICK_SECONDS, NO_CHANGE, Message, Outbox, cancel

_BEATS_PER_TIMEOUT = 10
_FAREWELL_SECONDS = 0.2


class Dismissed(Exception):
    """Stands for SystemExit, which would stop the event loop."""


class Link:
    def __init__(self, ticket: Ticket, failure_timeout: float) -> None:
        self._ticket, self._failure_timeout = ticket, failure_timeout
        self.change = NO_CHANGE
        self._connection: socket.socket | None = None
        self._lifeline: socket.socket | None = None
        self._pulse: _native.Pulse | None = None
        self._reader: asyncio.Task[None] | None = None
        self._inbox: deque[Message] = deque()
        self._news = asyncio.Event()
        self._silence = 0.0
        self._farewell: Message | None = None

    async def open(self) -> Message:
        """Returns the launcher's welcome."""
        try:
            self._connection = await self._ticket.dial(Channel.MEMBERSHIP)
            self._outbox = Outbox(self._connection)
            self._reader = asyncio.create_task(self._read(self._connection))
            self.post("hello", failure_timeout=self._failure_timeout)
            # The launcher may be slow while it starts many workers. The start timeout applies.
            welcome = await self.receive(is_patient=True)
            self._lifeline = await self._ticket.dial(Channel.LIFELINE)
        except OSError as error:
            raise self._excluded(f"it cannot reach adaptrun: {error}") from None
        self._lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        seconds = min(self._failure_timeout / _BEATS_PER_TIMEOUT, 1.0)
        self._pulse = _native.Pulse(self._lifeline.fileno(), seconds)
        return welcome

    def post(self, kind: str, **fields: object) -> None:
        if self._farewell is None:
            self._outbox.post({"kind": kind, **fields})

    async def receive(self, is_patient: bool = False) -> Message:
        """The launcher's next step. Steps are never skipped, unless this worker is out."""
        self._silence = 0.0
        while not self._inbox and self._farewell is None:
            if self._silence >= self._failure_timeout and not is_patient:
                self.end(f"it has not heard from adaptrun for {self._failure_timeout:g} s")
                break
            self._news.clear()
            began = time.monotonic()
            alarm = asyncio.get_running_loop().call_later(LONGEST_TICK_SECONDS / 2, self._news.set)
            await self._news.wait()
            alarm.cancel()
            self._silence += min(time.monotonic() - began, LONGEST_TICK_SECONDS)
        self.raise_if_out()
        return self._inbox.popleft()

    def raise_if_out(self) -> None:
        if self._farewell is not None:
            is_dismissed = self._farewell["kind"] == "dismissed"
            raise Dismissed if is_dismissed else self._excluded(self._farewell["reason"])

    def end(self, reason: str) -> None:
        """Only the first reason counts."""
        self._farewell = self._farewell or {"kind": "excluded", "reason": reason}
        self._news.set()

    async def close(self, reason: str) -> None:
        self.end(reason)
        if self._pulse is not None:
            self._pulse.stop()
            self._pulse = None
        if (reader := self._reader) is not None:
            self._reader = None
            await self._outbox.close(_FAREWELL_SECONDS)
            assert self._connection
            # The launcher closes the lifeline in turn. If it went first, it could overtake a leave.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
            await asyncio.wait([reader], timeout=_FAREWELL_SECONDS)
            await cancel(reader)
            self._close_sockets()

    def forget(self) -> None:
        """In a forked child, whose copy of the lifeline would hide this worker's death."""
        if self._pulse is not None:
            self._pulse.forget()
        self._close_sockets()

    def _close_sockets(self) -> None:
        for connection in (self._connection, self._lifeline):
            if connection is not None:
                connection.close()

    async def _read(self, connection: socket.socket) -> None:
        try:
            while True:
                self._take(await receive_message(connection))
        except OSError as error:
            self.end(f"it has lost adaptrun: {error}")

    def _take(self, message: Message) -> None:
        self._silence, kind = 0.0, message["kind"]
        if kind in ("excluded", "dismissed"):
            self._farewell = self._farewell or message
        elif kind == "change":
            self.change = message["change"]
        elif kind != "beat":
            self._inbox.append(message)
            self.change = NO_CHANGE
        self._news.set()

    def _excluded(self, reason: str) -> Excluded:
        return Excluded(f"Worker {self._ticket.rank} has no part in the job: {reason.rstrip('.')}.")
