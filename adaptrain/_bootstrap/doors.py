"""A rank's listeners, and all that it has opened while it is being wired."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any

from adaptrain._bootstrap import handshake
from adaptrain._bootstrap.addresses import Endpoint, listen_on_tcp
from adaptrain._bootstrap.handshake import Channel, Credentials
from adaptrain._bootstrap.sockets import limit_silence, readable
from adaptrain._memory_file import create_memory_file


class Doors:
    """Each has a new name, which proofs cover, so a rank of an earlier wiring cannot get in."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.connections: dict[tuple[int, Channel], socket.socket] = {}
        self.shared_memory_fd: int | None = None
        self._name = f"adaptrain-{secrets.token_hex(16)}"
        self._listeners: list[socket.socket] = []
        self._admissions: list[asyncio.Task[None]] = []
        self._offers_memory = False

    def open(self, local: int, remote: int, interfaces: Sequence[str]) -> dict[str, Any]:
        """Admits up to that many ranks of this host and of others. Returns how to dial here."""
        advert: dict[str, Any] = {"name": self._name}
        if local:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0{self._name}")
            listener.listen(socket.SOMAXCONN)
            self._admit(listener, local)
        if remote:
            listener = listen_on_tcp()
            self._admit(listener, remote)
            advert["endpoint"] = dataclasses.asdict(Endpoint.of(listener, interfaces))
        return advert

    def offer_memory(self) -> None:
        """To each rank of this host that has dialled here, or will.

        A memfd has no name, so it needs no room in /dev/shm and cannot outlive the job.
        """
        self.shared_memory_fd, self._offers_memory = create_memory_file("adaptrain"), True
        for (_, channel), connection in self.connections.items():
            self._offer_on(channel, connection)

    async def receive_memory(self, leader: int) -> None:
        connection = self.connections[leader, Channel.LOCAL]
        await readable(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            raise ConnectionError("it sent no shared memory")
        self.shared_memory_fd = descriptors[0]
        os.set_inheritable(self.shared_memory_fd, False)

    async def shut(self) -> None:
        """Once every rank has dialled. Leaves the connections as the engine wants them."""
        for admission in self._admissions:
            admission.cancel()
        await asyncio.gather(*self._admissions, return_exceptions=True)
        for listener in self._listeners:
            listener.close()
        for (_, channel), connection in self.connections.items():
            connection.setblocking(True)
            if channel != Channel.LOCAL:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                limit_silence(connection, 0)

    def abandon(self) -> None:
        """Closes everything. No coroutine may still be waiting on any of it."""
        for opened in (*self._listeners, *self.connections.values()):
            with contextlib.suppress(OSError):
                opened.close()
        descriptor, self.shared_memory_fd = self.shared_memory_fd, None
        if descriptor is not None:
            os.close(descriptor)

    def _admit(self, listener: socket.socket, peers: int) -> None:
        self._listeners.append(listener)
        credentials = Credentials(self.secret, self._name)
        admission = handshake.admit(listener, credentials, peers, self._keep)
        self._admissions.append(asyncio.create_task(admission))

    def _keep(self, peer: int, channel: Channel, connection: socket.socket) -> None:
        if (peer, channel) in self.connections:
            self.connections[peer, channel].close()
        self.connections[peer, channel] = connection
        self._offer_on(channel, connection)

    def _offer_on(self, channel: Channel, connection: socket.socket) -> None:
        if self._offers_memory and channel == Channel.LOCAL:
            assert self.shared_memory_fd is not None
            try:
                socket.send_fds(connection, [b"\0"], [self.shared_memory_fd], socket.MSG_NOSIGNAL)
            except OSError:  # The peer, if it lives, must not wait for it.
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
