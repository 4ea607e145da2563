"""The launcher's side: carries messages to and from the arbiter, and tells it the time."""

import asyncio
import contextlib
import itertools
import socket
import time
from dataclasses import dataclass, field

from adaptrain._bootstrap.handshake import Channel
from adaptrain._membership.arbiter import Arbiter, Tell
from adaptrain._membership.messages import Outbox, cancel, receive_request
from adaptrain._membership.rules import Events as Events
from adaptrain._membership.rules import Rules as Rules

_TICK_SECONDS = 0.05
_TICKS_PER_BEAT = 3
_FAREWELL_SECONDS = 1.0


@dataclass
class _Line:
    outbox: Outbox
    has_lifeline: bool = False
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class MembershipServer:
    def __init__(self, rules: Rules, events: Events) -> None:
        self._rules, self._events = rules, events
        self._arbiter = Arbiter(rules)
        self._lines: dict[int, _Line] = {}

    async def run(self) -> None:
        """Its clock, until cancelled."""
        if self._rules.mode == "fixed":
            await asyncio.Event().wait()
        for count in itertools.count():
            self._arbiter.tick(time.monotonic())
            self._act()
            if count % _TICKS_PER_BEAT == 0:
                for worker in self._arbiter.waiting_workers():
                    if (line := self._lines.get(worker)) and line.outbox.is_empty():
                        line.outbox.post({"kind": "beat"})
            await asyncio.sleep(_TICK_SECONDS)

    async def serve(self, worker: int, channel: Channel, connection: socket.socket) -> None:
        """Takes a connection that has proved the secret, and closes it in the end."""
        with connection, contextlib.suppress(OSError):
            if channel == Channel.LIFELINE:
                await self._feel_pulse(worker, connection)
            elif channel == Channel.MEMBERSHIP and self._rules.mode == "fixed":
                await self._hear_blame(worker, connection)
            elif channel == Channel.MEMBERSHIP:
                await self._greet(worker, connection)

    def expect(self, worker: int, host: str) -> None:
        """It is about to be started."""
        self._arbiter.expect(worker, host)

    def exited(self, worker: int, succeeded: bool) -> None:
        """Also if it could not be started, or its supervisor is lost."""
        if self._rules.mode != "fixed":
            self._arbiter.exited(worker, succeeded)
            self._act()

    def dismiss(self, worker: int) -> None:
        """Its slot is no longer offered: it leaves at the next commit, with status 0."""
        self._arbiter.dismiss(worker)
        self._act()

    def _act(self) -> None:
        # An event may call back. Taking one decision at a time keeps them in order even then.
        while self._arbiter.decisions:
            decision = self._arbiter.decisions.popleft()
            if not isinstance(decision, Tell):
                decision(self._events)
            elif line := self._lines.get(decision.worker):
                line.outbox.post(decision.message)
                if decision.is_last:
                    self._lines.pop(decision.worker).is_over.set()

    async def _hear_blame(self, worker: int, connection: socket.socket) -> None:
        blame = await receive_request(connection, "blame")
        ranks = range(self._rules.first_size)
        if blame["silent"] and all(rank in ranks for rank in (worker, *blame["silent"])):
            self._events.blamed(worker, blame["reason"], blame["silent"])

    async def _greet(self, worker: int, connection: socket.socket) -> None:
        # Until then the connection is nobody's, and its end changes nothing.
        hello = await receive_request(connection, "hello")
        line = _Line(Outbox(connection))
        try:
            if reason := self._arbiter.refusal(worker):
                line.outbox.post({"kind": "excluded", "reason": reason})
                return
            self._lines[worker] = line
            self._arbiter.hello(worker, hello["failure_timeout"])
            self._act()
            await self._until_over(
                worker, line, asyncio.create_task(self._hear(worker, connection))
            )
        finally:
            await line.outbox.close(_FAREWELL_SECONDS)

    async def _hear(self, worker: int, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                request = await receive_request(connection, "arrive", "dialled", "leave")
                self._arbiter.hear(worker, request)
                self._act()

    async def _feel_pulse(self, worker: int, connection: socket.socket) -> None:
        async def feel() -> None:
            with contextlib.suppress(OSError):
                while await asyncio.get_running_loop().sock_recv(connection, 4096):
                    self._arbiter.heard(worker)
                    await asyncio.sleep(0)  # sock_recv() does not yield while there is more.

        if (line := self._lines.get(worker)) and not line.has_lifeline:
            line.has_lifeline = True
            await self._until_over(worker, line, asyncio.create_task(feel()))

    async def _until_over(self, worker: int, line: _Line, reading: asyncio.Task[None]) -> None:
        """A worker is gone with either of its connections, and both go with the worker."""
        over = asyncio.create_task(line.is_over.wait())
        try:
            await asyncio.wait([reading, over], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
                self._events.departed(worker)
                self._arbiter.hung_up(worker)
                self._act()
        finally:
            await cancel(reading, over)
