"""A handshake that is altered or cut off at any byte, in either direction, admits nobody."""

import asyncio
import contextlib
import random
import socket
import uuid

import pytest

from adaptrain._bootstrap import handshake
from adaptrain._bootstrap.handshake import Channel, Credentials

JOB = Credentials(b"the secret", "rank 0")
# What each end sends before the listener decides.
PROVEN_BYTES = {"dialer": 72, "listener": 64}


def flip(place):
    return lambda index, byte: byte ^ random.Random(place).randint(1, 255) * (index == place)


def cut(place):
    return lambda index, byte: byte if index < place else None


async def carry(reader, writer, change):
    """Passes bytes on one at a time, until `change` gives None or a side hangs up."""
    index = 0
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while (byte := await reader.read(1)) and (changed := change(index, byte[0])) is not None:
            writer.write(bytes([changed]))
            index += 1


async def admitted_after(changes):
    """Rank n dials through a relay that makes the n-th change: (whose bytes, how)."""
    door, relay = (f"\0test-{uuid.uuid4().hex}" for _ in range(2))
    admitted, welcomed, errors = [], [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
    relayed = asyncio.Queue()

    def take(rank, channel, connection):
        admitted.append(rank)
        connection.close()

    async def dial(rank):
        with contextlib.suppress(ConnectionError):
            (await handshake.dial(relay, JOB, rank, Channel.DATA)).close()
            welcomed.append(rank)

    with socket.create_server(door, family=socket.AF_UNIX) as listener:
        admission = asyncio.create_task(handshake.admit(listener, JOB, 1, take))
        async with await asyncio.start_unix_server(lambda *ends: relayed.put_nowait(ends), relay):
            for rank, (sender, change) in enumerate(changes):
                dialling = asyncio.create_task(dial(rank))
                near, far = await relayed.get(), await asyncio.open_unix_connection(door)
                how = {"dialer": cut(1000), "listener": cut(1000), sender: change}
                await asyncio.gather(
                    carry(near[0], far[1], how["dialer"]),
                    carry(far[0], near[1], how["listener"]),
                    dialling,
                )
        admission.cancel()
        await asyncio.wait([admission])
    assert (welcomed, errors) == (admitted, [])
    return admitted


@pytest.mark.parametrize("damage", [flip, cut])
@pytest.mark.parametrize("sender", PROVEN_BYTES)
def test_only_the_undamaged_handshake_gets_in(sender, damage, monkeypatch):
    monkeypatch.setattr(handshake, "_REDIALS", 0)  # The relay takes one connection for each rank.
    places = PROVEN_BYTES[sender]
    changes = [(sender, damage(place)) for place in (*range(places), 1000)]

    assert asyncio.run(asyncio.wait_for(admitted_after(changes), 60)) == [places]
