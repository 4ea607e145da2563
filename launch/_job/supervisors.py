"""The launcher's connections to its supervisors. ``_supervisor.py`` lists what they say."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass
from typing import Any, Protocol

from adaptrain._bootstrap.rendezvous import receive_message, send_message
from adaptrain.launch._job.tasks import Tasks
from adaptrain.launch._supervisor import notice_dead_peer


@dataclass(frozen=True)
class Greeting:
    host: str
    network: str
    ranks: list[int]
    # The interface of each address of its host.
    addresses: dict[str, str]
    # Only rank 0's supervisor has one.
    spare_port: int | None


class Listener(Protocol):
    def welcome(self, supervisor: "Supervisor") -> None: ...

    def hear(self, supervisor: "Supervisor", report: dict[str, Any]) -> None: ...

    def hung_up(self, supervisor: "Supervisor") -> None: ...


class Supervisor:
    """It may be frozen or cut off at any time, so nothing here makes the caller wait for it."""

    greeting: Greeting

    def __init__(self, output: socket.socket) -> None:
        self._connections = [output]
        self._orders: asyncio.Queue[object] = asyncio.Queue()
        # The addresses at both ends of its connection, or none if that stays on this host.
        self.proven_addresses = _addresses_between_hosts(output)
        self.has_reported_exit = False
        # Done once it has hung up or is abandoned. Its last output may still be on the way.
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def tell(self, order: object) -> None:
        self._orders.put_nowait(order)

    def watch_host(self, seconds: float) -> None:
        """It is given up if its host does not answer for that long, however idle it is itself."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                notice_dead_peer(connection, seconds)

    def abandon(self) -> None:
        """Output that has arrived is still shown. If it ever hears of this, it stops its ranks."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._mark_gone()

    async def converse(self, control: socket.socket, listener: Listener) -> None:
        self._connections.append(control)
        with control:
            sending = asyncio.create_task(self._send_orders(control))
            try:
                await self._listen(control, listener)
            except ConnectionError:
                pass
            except OSError:  # Timed out or unreachable: its output will not end by itself.
                self.abandon()
            finally:
                sending.cancel()
                await asyncio.wait([sending])
                self._mark_gone()

    async def _listen(self, control: socket.socket, listener: Listener) -> None:
        notice_dead_peer(control)
        self.greeting = Greeting(**await receive_message(control))
        listener.welcome(self)
        try:
            while True:
                report = await receive_message(control)
                self.has_reported_exit |= "code" in report
                listener.hear(self, report)
        except OSError:
            listener.hung_up(self)
            raise

    async def _send_orders(self, control: socket.socket) -> None:
        with contextlib.suppress(OSError):  # Whoever reads from the connection reports its loss.
            while True:
                await send_message(control, await self._orders.get())

    def _mark_gone(self) -> None:
        if not self.gone.done():
            self.gone.set_result(None)


class Supervisors:
    """Those that are connected, each by the first of its ranks."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._connected: dict[int, Supervisor] = {}

    def present(self) -> list[Supervisor]:
        return list(self._connected.values())

    def take_output(self, rank: int, connection: socket.socket) -> None:
        """A supervisor makes this connection first."""
        supervisor = self._connected[rank] = Supervisor(connection)
        supervisor.gone.add_done_callback(lambda _: self._connected.pop(rank, None))
        notice_dead_peer(connection)

    def take_control(self, rank: int, connection: socket.socket, listener: Listener) -> None:
        if supervisor := self._connected.get(rank):
            self._tasks.spawn(supervisor.converse(connection, listener))
        else:
            connection.close()

    def abandon(self, rank: int) -> None:
        if supervisor := self._connected.get(rank):
            supervisor.abandon()


def _addresses_between_hosts(connection: socket.socket) -> list[str]:
    try:
        ends = (connection.getsockname(), connection.getpeername())
    except OSError:  # It has been reset already.
        return []
    near, far = (str(end[0]).removeprefix("::ffff:") for end in ends)
    return [] if near == far else [near, far]
