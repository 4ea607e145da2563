"""Runs --host-discovery-script, whatever it may do."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
from typing import IO

from adaptrain.launch import _processes
from adaptrain.launch._hosts import Host, parse_discovered_hosts

INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 30.0
_MOST_BYTES = 1 << 20
_QUOTED_CHARACTERS = 200


class DiscoveryFailed(Exception):
    def __init__(self, deed: str, detail: str = "") -> None:
        """``deed`` is as in "exited with status 1". ``detail`` may differ from run to run."""
        super().__init__(f"{deed}: {detail}" if detail else deed)
        self.deed = deed


async def discover(script: str, default_slots: int, children: _processes.Children) -> list[Host]:
    output = await _run(_as_command(script), children)
    try:
        return parse_discovered_hosts(output, default_slots)
    except ValueError as error:
        raise DiscoveryFailed("printed no list of hosts", str(error).rstrip(".")) from None


def _as_command(script: str) -> str:
    """The name of a file is taken as it is, and anything else is for the shell to read."""
    return shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script


class _Capture:
    """Never waits for the end of the pipe, which a process in the background may hold open."""

    def __init__(self, pipe: IO[bytes] | None, overflowed: asyncio.Event) -> None:
        assert pipe
        self._pipe, self._overflowed = pipe, overflowed
        self.data = bytearray()
        os.set_blocking(pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def close(self) -> None:
        self._read()
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._pipe.close()

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while len(self.data) <= _MOST_BYTES:
                if not (piece := os.read(self._pipe.fileno(), 1 << 16)):
                    break
                self.data += piece
            else:
                self._overflowed.set()
            asyncio.get_running_loop().remove_reader(self._pipe)


async def _run(command: str, children: _processes.Children) -> bytes:
    over = asyncio.Event()
    try:
        process = children.start(
            ["/bin/sh", "-c", "--", command],
            lambda _code: over.set(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise DiscoveryFailed(f"could not be started: {error.strerror}") from None
    output, errors = _Capture(process.stdout, over), _Capture(process.stderr, over)
    try:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(over.wait(), TIMEOUT_SECONDS)
    finally:
        _processes.kill_tree(process)
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        output.close()
        errors.close()
    if max(len(output.data), len(errors.data)) > _MOST_BYTES:
        raise DiscoveryFailed(f"printed more than {_MOST_BYTES >> 20} MiB")
    if process.returncode is None:
        raise DiscoveryFailed(f"did not end within {TIMEOUT_SECONDS:g} s, and was killed")
    if process.returncode:
        last_line = errors.data.decode(errors="replace").strip().rpartition("\n")[2]
        quoted = repr(last_line[:_QUOTED_CHARACTERS]) if last_line else ""
        raise DiscoveryFailed(_processes.describe_exit(process.returncode), quoted)
    return bytes(output.data)
