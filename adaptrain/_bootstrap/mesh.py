"""Opens the sockets between ranks. Of any two, the higher rank dials the lower."""

import asyncio
from collections.abc import Sequence
from typing import Any

from adaptrain._bootstrap import handshake
from adaptrain._bootstrap.addresses import Endpoint
from adaptrain._bootstrap.doors import Doors
from adaptrain._bootstrap.handshake import Channel, Credentials, Patience
from adaptrain._bootstrap.roster import Roster
from adaptrain._bootstrap.wiring import MpiBinding, Wiring

# Each tries several addresses at a time, and a large job has thousands of peers.
_DIALS_AT_ONCE = 32


class Mesh:
    """One rank's sockets while they are being opened. Coroutines run on one event loop."""

    def __init__(
        self, rank: int, roster: Roster, doors: Doors, patience: Patience = handshake.USUAL_PATIENCE
    ) -> None:
        self._rank, self._roster, self._doors, self._patience = rank, roster, doors, patience
        self._local_peers = roster.local_peers(rank)
        self._remote_peers = roster.remote_peers(rank)
        self._leader = roster.host_ranks(rank)[0]

    def prepare(self) -> None:
        """Makes room for the connections, and the host's shared memory if this rank leads it."""
        local, remote = len(self._local_peers), len(self._remote_peers)
        handshake.reserve_descriptors(local + remote, kept=local + 2 * remote)
        if self._leader == self._rank and local:
            self._doors.offer_memory()

    async def listen(self, interfaces: Sequence[str]) -> dict[str, Any]:
        """Prepares, starts to admit higher ranks, and returns what they need in order to dial."""
        self.prepare()
        local, remote = (
            sum(peer > self._rank for peer in peers)
            for peers in (self._local_peers, self._remote_peers)
        )
        return self._doors.open(local, remote, interfaces)

    async def dial(self, adverts: Sequence[dict[str, Any]]) -> dict[int, OSError]:
        """Connects to all lower ranks. Starts no new dial after a failure, and returns those."""
        # Nearest first, so that the ranks do not all begin at rank 0.
        waiting = sorted(
            peer for peer in self._local_peers + self._remote_peers if peer < self._rank
        )
        failures: dict[int, OSError] = {}

        async def dial_in_turn() -> None:
            while waiting and not failures:
                peer = waiting.pop()
                try:
                    await self._dial_peer(peer, adverts[peer])
                except OSError as error:
                    failures[peer] = error

        diallers = [dial_in_turn() for _ in range(min(_DIALS_AT_ONCE, len(waiting)))]
        # This way a cancelled call, too, returns only when all of them have ended.
        for outcome in await asyncio.gather(*diallers, return_exceptions=True):
            if outcome is not None:
                raise outcome
        return failures

    def wiring(self, mpi: MpiBinding | None) -> Wiring:
        """Once all ranks have dialled, and the doors are shut."""
        roster, opened = self._roster, self._doors.connections
        return Wiring(
            rank=self._rank,
            size=len(roster.members),
            host_of_rank=roster.host_of_rank,
            host_names=roster.host_names,
            local_cores=roster.local_cores(self._rank),
            local_sockets={peer: opened[peer, Channel.LOCAL] for peer in self._local_peers},
            shared_memory_fd=self._doors.shared_memory_fd,
            remote_sockets={
                peer: (opened[peer, Channel.CONTROL], opened[peer, Channel.DATA])
                for peer in self._remote_peers
            },
            mpi=mpi,
            numa_node_of_rank=[member.numa_node for member in roster.members],
            launched_as=[member.launched_as for member in roster.members],
        )

    async def _dial_peer(self, peer: int, advert: dict[str, Any]) -> None:
        caller = (Credentials(self._doors.secret, advert["name"]), self._rank)
        opened, patience = self._doors.connections, self._patience
        if peer in self._local_peers:
            name = f"\0{advert['name']}"
            opened[peer, Channel.LOCAL] = await handshake.dial(name, *caller, Channel.LOCAL)
            if peer == self._leader:
                await self._doors.receive_memory(peer)
            return
        endpoint = Endpoint(**advert["endpoint"])
        control = await handshake.dial_any(endpoint, *caller, Channel.CONTROL, patience)
        opened[peer, Channel.CONTROL] = control
        address = control.getpeername()[:2]
        opened[peer, Channel.DATA] = await handshake.dial(address, *caller, Channel.DATA, patience)
