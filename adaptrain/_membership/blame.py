"""In a fixed job, tells the launcher of silent ranks. The training thread may be too busy to."""

import asyncio
import contextlib
import threading
from collections.abc import Mapping

from adaptrain import _native
from adaptrain._bootstrap.framing import send_message
from adaptrain._bootstrap.handshake import Channel
from adaptrain._bootstrap.rendezvous import Ticket

# It may be this rank that is cut off, and shutdown() waits for the attempt.
_ATTEMPT_SECONDS = 2.0


def watch_for_silence(
    session: _native.Session, ticket: Ticket, launched_as: list[int]
) -> threading.Thread:
    """The thread ends with the session. `launched_as` has the launcher's number for each rank."""

    def watch() -> None:
        if not (failure := session.await_failure()) or not failure[1]:
            return
        blame = {"reason": failure[0], "silent": [launched_as[rank] for rank in failure[1]]}
        with (
            contextlib.closing(asyncio.SelectorEventLoop()) as loop,
            contextlib.suppress(OSError, asyncio.TimeoutError),
        ):
            loop.run_until_complete(_report(ticket, blame))

    watcher = threading.Thread(target=watch, name="adaptrain-blame", daemon=True)
    watcher.start()
    return watcher


async def _report(ticket: Ticket, blame: Mapping[str, object]) -> None:
    async def send() -> None:
        with await ticket.dial(Channel.MEMBERSHIP) as connection:
            await send_message(connection, {"kind": "blame", **blame})
            # The launcher hangs up once it has heard. This rank's exit must not get there first.
            await asyncio.get_running_loop().sock_recv(connection, 1)

    await asyncio.wait_for(send(), _ATTEMPT_SECONDS)
