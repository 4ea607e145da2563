"""What the processes of a training job report, on a Unix socket that no cut link affects.

worker    -> conductor   a line of JSON for each finished step
conductor -> worker      a line with the number of the last step that it may begin
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import selectors
import socket
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

JOURNAL_VARIABLE = "_ADAPTRAIN_JOURNAL"
_CREDENTIALS = struct.Struct("3i")


@dataclass(frozen=True)
class Step:
    """One that a worker has finished."""

    number: int
    # On the monotonic clock, which the testbed's hosts share.
    finish: float
    # Those that took part in the step's last collective call, in the order of their ranks.
    hosts: list[int]
    # Of the weights.
    digest: int
    host: int
    # Spent on taking the state from rank 0, or giving it, since the step before.
    copy_seconds: float = 0.0


class Reporter:
    """A worker's end."""

    def __init__(self) -> None:
        self.host = int(socket.gethostname().removeprefix("host"))
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(os.environ[JOURNAL_VARIABLE])
        self._orders = self._connection.makefile()
        self._limit = 0

    def await_turn(self, number: int) -> None:
        while number > self._limit:
            self._limit = int(self._orders.readline())

    def report(self, number: int, hosts: list[int], digest: int, copy_seconds: float = 0) -> None:
        step = Step(number, time.monotonic(), hosts, digest, self.host, copy_seconds)
        self._connection.sendall(json.dumps(dataclasses.asdict(step)).encode() + b"\n")


@dataclass(eq=False)
class Worker:
    """A process that has connected to the journal."""

    process: psutil.Process
    connection: socket.socket
    steps: list[Step] = field(default_factory=list)
    has_ended: bool = False
    # Whether the conductor has taken it out of the job.
    is_lost: bool = False
    unread: bytes = b""

    def allow(self, number: int) -> None:
        with contextlib.suppress(ConnectionError):  # `Journal.read` notes its end.
            self.connection.sendall(f"{number}\n".encode())


class Journal:
    def __init__(self, path: Path) -> None:
        self.workers: list[Worker] = []
        self._limit = 0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def allow(self, number: int, *, but: Worker | None = None) -> None:
        """Lets the workers, and later ones, run to the end of that step."""
        self._limit = number
        for worker in self.workers:
            if worker is not but and not worker.has_ended:
                worker.allow(number)

    def read(self, seconds: float) -> None:
        """Returns once there is news, or after that time."""
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._hear(key.data)
            else:
                self._admit()

    def disagreement(self) -> str | None:
        """Names the first step after which two workers had different weights, if there is one."""
        first: dict[int, Step] = {}
        for worker in self.workers:
            # A step may be rolled back and made again. A lost worker had no chance to.
            kept = {step.number: step for step in worker.steps[: -1 if worker.is_lost else None]}
            for step in kept.values():
                if (other := first.setdefault(step.number, step)).digest != step.digest:
                    hosts = f"host{other.host} and host{step.host}"
                    return f"the weights differ between {hosts} after step {step.number}"
        return None

    def close(self) -> None:
        self._selector.close()
        self._listener.close()
        for worker in self.workers:
            worker.connection.close()

    def _admit(self) -> None:
        connection, _ = self._listener.accept()
        # The kernel gives the id that the process has out here, not that within the testbed.
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        try:
            worker = Worker(psutil.Process(_CREDENTIALS.unpack(peer)[0]), connection)
        except psutil.NoSuchProcess:
            connection.close()
            return
        self.workers.append(worker)
        self._selector.register(connection, selectors.EVENT_READ, worker)
        worker.allow(self._limit)

    def _hear(self, worker: Worker) -> None:
        try:
            data = worker.connection.recv(1 << 20)
        except ConnectionError:
            data = b""
        *lines, worker.unread = (worker.unread + data).split(b"\n")
        worker.steps += (Step(**json.loads(line)) for line in lines)
        if not data:
            worker.has_ended = True
            self._selector.unregister(worker.connection)
