"""Only a connection that proves the secret gets past a listener."""

import asyncio
import contextlib
import os

import pytest

from adaptrain._bootstrap import handshake
from adaptrain._bootstrap.addresses import Endpoint, listen_on_tcp, network_identity
from adaptrain._bootstrap.handshake import Channel, Credentials

JOB = Credentials(b"the secret", "rank 0")


def with_listener(visit):
    """Who was admitted, once ``visit(address)`` has run and then rank 3 has dialled properly."""
    admitted = []

    def take(rank, channel, connection):
        admitted.append((rank, channel))
        connection.close()

    async def scenario():
        with listen_on_tcp(loopback_only=True) as listener:
            admission = asyncio.create_task(handshake.admit(listener, JOB, 1, take))
            await visit(listener.getsockname())
            (await handshake.dial(listener.getsockname(), JOB, 3, Channel.DATA)).close()
            admission.cancel()
            await asyncio.wait([admission])

    asyncio.run(asyncio.wait_for(scenario(), 30))
    return admitted


@pytest.mark.parametrize(
    "credentials",
    [Credentials(b"another job", JOB.listener_name), Credentials(JOB.secret, "rank 1")],
    ids=["wrong secret", "wrong listener"],
)
def test_a_dialer_notices_a_listener_that_it_did_not_mean(credentials):
    async def visit(address):
        with pytest.raises(ConnectionError, match="something else answered"):
            await handshake.dial(address, credentials, 1, Channel.CONTROL)

    assert with_listener(visit) == [(3, Channel.DATA)]


@pytest.mark.parametrize(
    "garbage",
    [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(72), os.urandom(100_000)],
    ids=["nothing", "http", "claim without proof", "noise"],
)
def test_garbage_is_hung_up_on(garbage):
    async def visit(address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(garbage)
        writer.write_eof()
        with contextlib.suppress(ConnectionError):
            assert len(await reader.read()) in (0, 64)  # At most the challenge, never the welcome.
        writer.close()

    assert with_listener(visit) == [(3, Channel.DATA)]


def test_idle_connections_neither_pile_up_nor_keep_a_rank_out():
    writers = []

    async def visit(address):
        oldest, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        for _ in range(100):
            writers.append((await asyncio.open_connection(*address))[1])
        assert await oldest.read() == b""
        for writer in writers[:50]:
            writer.close()

    assert with_listener(visit) == [(3, Channel.DATA)]


@pytest.mark.parametrize(("words", "claims"), [(b"", 1), (bytes(32), 2)], ids=["mute", "speaking"])
@pytest.mark.parametrize("by_endpoint", [False, True])
def test_a_crowd_in_the_middle_of_a_handshake_keeps_no_rank_out(
    words, claims, by_endpoint, monkeypatch
):
    crowd, attempts = [], []

    async def visit(address):
        async def claim_late(offer, *who, claim=handshake._Offer.claim):
            attempts.append(who)
            while len(crowd) < 100:
                crowd.append(await asyncio.open_connection(*address))
                crowd[-1][1].write(words)
            await crowd[0][0].read()  # Once it has been dropped.
            return await claim(offer, *who)

        monkeypatch.setattr(handshake._Offer, "claim", claim_late)
        endpoint = Endpoint(network_identity(), {address[0]: "lo"}, address[1])
        dial, where = (handshake.dial_any, endpoint) if by_endpoint else (handshake.dial, address)
        (await dial(where, JOB, 1, Channel.CONTROL)).close()
        monkeypatch.undo()
        for _, writer in crowd:
            writer.close()

    assert with_listener(visit) == [(1, Channel.CONTROL), (3, Channel.DATA)]
    assert len(attempts) == claims


def test_the_first_address_that_works_is_taken():
    async def visit(address):
        # The listener is bound to 127.0.0.1 alone, so the other address refuses.
        endpoint = Endpoint(network_identity(), {"127.0.0.2": "a", "127.0.0.1": "b"}, address[1])
        with await handshake.dial_any(endpoint, JOB, 1, Channel.CONTROL) as connection:
            assert connection.getpeername() == address

    assert with_listener(visit) == [(1, Channel.CONTROL), (3, Channel.DATA)]


def test_another_hosts_loopback_is_not_dialled():
    async def visit(address):
        endpoint = Endpoint("another host", {"127.0.0.1": "lo"}, address[1])
        with pytest.raises(ConnectionError, match=r"lo 127.0.0.1 \(loopback\)"):
            await handshake.dial_any(endpoint, JOB, 1, Channel.CONTROL)

    assert with_listener(visit) == [(3, Channel.DATA)]
