"""Rubbish from a process that knows the secret, as one of another version would send it."""

import asyncio
import contextlib
import copy
import json
import random
import socket
import struct
import tracemalloc
from unittest import mock

import pytest

from adaptrain._bootstrap import framing, handshake
from adaptrain._bootstrap.handshake import Channel, Credentials
from adaptrain._bootstrap.rendezvous import RendezvousServer
from adaptrain._membership.server import MembershipServer
from support.model_job import rules

CREDENTIALS = Credentials(b"secret", "launcher")
HELLO = {"kind": "hello", "failure_timeout": 60}
ARRIVE = {
    "kind": "arrive",
    "terms": {"shared": {"A": "1"}, "stand_ins": {}},
    "silent": [7],
    "has_state": True,
    "is_recovering": False,
    "report": {},
}
BLAME = {"kind": "blame", "reason": "rank 1 is silent", "silent": [1]}
STEP = {"step": "meet", "members": [0, 1], "value": None, "seconds": 60}


def framed(body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return struct.pack("!I", len(body)) + body


def rubbish(good, seed):
    """Frames that are like the good message, but none is good."""
    chance = random.Random(seed)
    text = json.dumps(good).encode()
    yield struct.pack("!I", framing.MOST_REQUEST_BYTES + 1)
    yield from map(framed, [b"", b"[" * 100_000, b"9" * 5000, b"\xff\xfe\xfd", [], None, "kind"])
    yield framed({**good, "extra": 1})
    for _ in range(10):
        yield framed(text[: chance.randrange(len(text))])
        yield framed(chance.randbytes(chance.randrange(1, 200)))
    for name, value in good.items():
        yield framed({other: good[other] for other in good if other != name})
        wrong = [None, 1.5e300, float("nan"), -1, [[]], [True], "?", {"a": []}]
        for other in [json.loads("[" * 20 + "]" * 20), *(wrong if value is not None else [])]:
            # Any text is a good reason, and any mapping a good report.
            if not (name in ("reason", "step", "report") and type(other) is type(value)):
                yield framed({**copy.deepcopy(good), name: other})


class Launcher:
    def __init__(self, mode):
        self.events = mock.Mock()
        self.membership = MembershipServer(rules(mode=mode, first_size=2), self.events)
        self.rendezvous = RendezvousServer(2)
        self.tasks, self.connections = [], []
        for worker in (0, 1):
            self.membership.expect(worker, "host")

    def take(self, worker, channel, connection):
        if channel == Channel.RENDEZVOUS:
            serving = self.rendezvous.serve(worker, connection)
        else:
            serving = self.membership.serve(worker, channel, connection)
        self.tasks.append(asyncio.create_task(serving))

    async def dial(self, worker, channel, *messages):
        connection = await handshake.dial(self.address, CREDENTIALS, worker, channel)
        self.connections.append(connection)
        for message in messages:
            frame = message if isinstance(message, bytes) else framed(message)
            await asyncio.get_running_loop().sock_sendall(connection, frame)
        return connection

    async def drops(self, worker, channel, *messages):
        """Returns what it has said before."""
        said = []
        connection = await self.dial(worker, channel, *messages)
        with connection, contextlib.suppress(ConnectionError):
            while True:
                said.append(await framing.receive_message(connection))
        return said

    def run(self, scenario):
        async def main():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.address = listener.getsockname()
                admission = handshake.admit(listener, CREDENTIALS, 2, self.take)
                self.tasks += map(asyncio.create_task, (admission, self.membership.run()))
                try:
                    await asyncio.wait_for(scenario(), 60)
                finally:
                    for task in self.tasks:
                        task.cancel()
                    outcomes = await asyncio.gather(*self.tasks, return_exceptions=True)
                    for connection in self.connections:
                        connection.close()
            assert not [one for one in outcomes if isinstance(one, Exception)]

        asyncio.run(main())


async def next_step(connection):
    while (message := await framing.receive_message(connection))["kind"] == "beat":
        pass
    return message


def test_rubbish_and_impostors_are_dropped_and_the_meeting_goes_on():
    launcher = Launcher("elastic")

    async def scenario():
        first = await launcher.dial(0, Channel.MEMBERSHIP, HELLO, ARRIVE)
        assert (await next_step(first))["kind"] == "welcome"
        for frame in (*rubbish(HELLO, 1), ARRIVE, BLAME):
            for worker in (0, 1):
                assert await launcher.drops(worker, Channel.MEMBERSHIP, frame) == []
        for worker, reason in ((0, "another process has joined"), (2**32 - 1, "did not start it")):
            (refusal,) = await launcher.drops(worker, Channel.MEMBERSHIP, HELLO, ARRIVE)
            assert reason in refusal["reason"]
        for worker, channel in ((1, Channel.LIFELINE), (9, Channel.LIFELINE), (0, Channel.DATA)):
            assert await launcher.drops(worker, channel) == []
        with pytest.raises(ConnectionError):
            await launcher.dial(0, 99)
        await launcher.dial(1, Channel.MEMBERSHIP, HELLO, ARRIVE)
        assert (await next_step(first))["workers"] == [0, 1]

    launcher.run(scenario)
    assert launcher.events.method_calls == []


def test_a_newcomer_that_talks_rubbish_loses_only_its_own_place():
    launcher = Launcher("elastic")

    async def scenario():
        first = await launcher.dial(0, Channel.MEMBERSHIP, HELLO, ARRIVE)
        assert (await next_step(first))["kind"] == "welcome"
        for worker, frame in enumerate((*rubbish(ARRIVE, 2), HELLO), start=2):
            launcher.membership.expect(worker, "host")
            said = await launcher.drops(worker, Channel.MEMBERSHIP, HELLO, frame)
            assert said[0]["kind"] == "welcome"
            (refusal,) = await launcher.drops(worker, Channel.MEMBERSHIP, HELLO)
            assert refusal["kind"] == "excluded"
        await launcher.dial(1, Channel.MEMBERSHIP, HELLO, ARRIVE)
        assert (await next_step(first))["workers"] == [0, 1]

    launcher.run(scenario)
    assert {name for name, _, _ in launcher.events.method_calls} == {"departed"}


def test_a_fixed_job_hears_only_good_blame_and_good_steps():
    launcher = Launcher("fixed")

    async def scenario():
        first = await launcher.dial(0, Channel.RENDEZVOUS, {**STEP, "value": "a"})
        for frame in (*rubbish(STEP, 3), {**STEP, "members": [0]}, {**STEP, "members": [1, 2]}):
            assert await launcher.drops(1, Channel.RENDEZVOUS, frame) == []
        for frame in (*rubbish(BLAME, 4), {**BLAME, "silent": [2]}, HELLO):
            assert await launcher.drops(0, Channel.MEMBERSHIP, frame) == []
        for channel in (Channel.RENDEZVOUS, Channel.MEMBERSHIP):
            assert await launcher.drops(2, channel, BLAME) == []
        await launcher.drops(0, Channel.MEMBERSHIP, BLAME)
        await launcher.dial(1, Channel.RENDEZVOUS, {**STEP, "value": "b"})
        assert await framing.receive_message(first) == {"values": ["a", "b"]}

    launcher.run(scenario)
    assert launcher.events.method_calls == [mock.call.blamed(0, "rank 1 is silent", [1])]


@pytest.mark.parametrize(
    ("length", "error"),
    [(framing.MOST_BYTES + 1, "but the limit is 67108864"), (framing.MOST_BYTES, "was closed")],
)
def test_a_length_that_is_only_claimed_costs_no_memory(length, error):
    near, far = socket.socketpair()
    with far:
        far.sendall(struct.pack("!I", length) + b"[")
    near.setblocking(False)
    tracemalloc.start()
    with near, pytest.raises(ConnectionError, match=error):
        asyncio.run(framing.receive_message(near))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 1 << 20
