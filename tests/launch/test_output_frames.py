"""The frames in which output travels from a supervisor to the launcher."""

import asyncio
import os
import random
import socket
import struct

import pytest

from adaptrain.launch._output import STDERR, STDOUT, OutputSender, receive_output

LIMIT = 2 << 20
PIECES = [(0, STDOUT, b"one\n"), (7, STDERR, b""), (1, STDERR, b"\xff two")]


def header(rank, stream, length):
    return struct.pack("!IBI", rank, stream, length)


FRAMES = [header(rank, stream, len(data)) + data for rank, stream, data in PIECES]


async def shown_after(speak):
    near, far = socket.socketpair()
    near.setblocking(False)
    far.setblocking(False)
    shown = []

    async def show(*piece):
        shown.append(piece)

    with near:
        await asyncio.wait_for(asyncio.gather(speak(near), receive_output(far, show)), 60)
    return shown


async def shown_of(sent, hangs_up=True):
    async def speak(connection):
        connection.sendall(sent)
        if hangs_up:
            connection.close()

    return await shown_after(speak)


def test_only_whole_frames_are_shown_wherever_the_connection_ends():
    sent = b"".join(FRAMES)
    for end in range(len(sent) + 1):
        whole = sum(len(b"".join(FRAMES[: index + 1])) <= end for index in range(len(FRAMES)))
        assert asyncio.run(shown_of(sent[:end])) == PIECES[:whole]


@pytest.mark.parametrize(("stream", "length"), [(1, LIMIT + 1), (1, 2**32 - 1), (0, 1), (3, 1)])
def test_a_wrong_header_is_refused_without_waiting_for_its_body(stream, length, capsys):
    shown = asyncio.run(shown_of(FRAMES[0] + header(0, stream, length), hangs_up=False))

    assert shown == PIECES[:1]
    assert f"malformed frame (stream {stream}, {length} bytes)" in capsys.readouterr().err


def test_damaged_frames_never_raise_or_show_what_was_not_sent():
    async def try_many():
        dice, counts = random.Random(0), set()
        for _ in range(1000):
            sent = bytearray(b"".join(FRAMES))
            for _ in range(dice.randint(1, 3)):
                place = dice.randrange(len(sent))
                sent[place : place + dice.randint(0, 2)] = dice.randbytes(dice.randint(0, 2))
            shown = await shown_of(sent)
            assert all(stream in (STDOUT, STDERR) for _, stream, _ in shown)
            assert sent.startswith(b"".join(header(*to, len(data)) + data for *to, data in shown))
            counts.add(len(shown))
        return counts

    assert asyncio.run(try_many()) == {0, 1, 2, 3}


def test_a_line_that_is_longer_than_any_frame_arrives_whole(monkeypatch):
    monkeypatch.setattr("adaptrain.launch._output._LINE_SECONDS", 60)
    line = b"x" * (3 * LIMIT) + b"\n"

    async def speak(connection):
        reading, writing = os.pipe()

        def write():
            with open(writing, "wb") as pipe:
                pipe.write(line)

        with open(reading, "rb") as pipe:
            forwarding = OutputSender(connection).forward(pipe, 0, STDOUT)
            await asyncio.gather(asyncio.to_thread(write), forwarding)
        connection.close()

    assert b"".join(data for _, _, data in asyncio.run(shown_after(speak))) == line
