"""What a running job has in every mode, from its first connection to its last line."""

import asyncio
import functools
import os
import secrets
import shlex
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, Protocol

from adaptrain._bootstrap import handshake
from adaptrain._bootstrap.addresses import Endpoint
from adaptrain._bootstrap.exchange import name_ranks
from adaptrain._bootstrap.handshake import Channel
from adaptrain._bootstrap.rendezvous import RendezvousServer, launcher_credentials
from adaptrain._membership.server import Events, MembershipServer
from adaptrain._memory_file import create_memory_file
from adaptrain.launch import _processes
from adaptrain.launch._briefing import Briefing
from adaptrain.launch._console import Console
from adaptrain.launch._job.ending import STAGE_SECONDS, Ending, stop_descendants, stop_supervisors
from adaptrain.launch._job.supervisors import Supervisor, Supervisors
from adaptrain.launch._job.tasks import Tasks, wait_for_all
from adaptrain.launch._output import read_pieces, receive_output
from adaptrain.launch._plan import Plan
from adaptrain.launch._starter import Carrier

_GRACE_AFTER_SIGNAL_SECONDS = 3.0


class Policy(Events, Protocol):
    """What to start, and what follows from each event. It hears none once the job is ending."""

    async def run(self) -> None:
        """Calls ``Job.begin``, and starts the ranks. It is cancelled when the job ends."""

    def welcome(self, supervisor: Supervisor) -> None: ...

    def rank_exited(self, supervisor: Supervisor, rank: int, code: int, how: str) -> None:
        """``how`` is as in "exited with status 7"."""

    def hung_up(self, supervisor: Supervisor) -> None: ...

    def awaits_supervisors(self) -> bool:
        """Whether a carrier is still on its way to a host."""

    def finishers(self) -> list[int]: ...


class Job:
    # These three exist once the job has begun.
    briefing: Briefing
    membership: MembershipServer
    rendezvous: RendezvousServer

    def __init__(self, plan: Plan, endpoint: Endpoint) -> None:
        loop = asyncio.get_running_loop()
        self.plan, self._endpoint = plan, endpoint
        self.children = _processes.Children()
        # What is cancelled as soon as the job ends.
        self.duties = Tasks(self._crashed)
        self._connections = Tasks(self._crashed)
        self._outputs = Tasks(self._crashed)
        self.supervisors = Supervisors(self._connections)
        self._console = Console(plan.style, self._output_failed)
        self._ending: asyncio.Future[Ending] = loop.create_future()
        self._interrupted: asyncio.Future[None] = loop.create_future()
        self._lost_output: Ending | None = None
        self._carrier_status: int | None = None
        self._warnings: set[str] = set()

    async def run(self, listener: socket.socket, policy: Policy) -> int:
        self._listener, self._policy = listener, policy
        _processes.on_ending_signal(self._signalled)
        handshake.reserve_descriptors(self.plan.size)
        with tempfile.TemporaryDirectory(prefix="adaptrun-") as scratch:
            self.scratch = Path(scratch)
            self.duties.spawn(policy.run())
            return await self._shut_down(await self._ending)

    def begin(self, size: int) -> None:
        """Gets ready for the first ``size`` ranks. The job may have ended over that."""
        plan, directory, secret = self.plan, os.getcwd(), secrets.token_hex(32)
        self.briefing = Briefing(
            plan.command,
            directory,
            {**plan.environment, "PWD": directory},
            size,
            secret,
            self._endpoint,
            plan.needs_directory,
            plan.bind_to_numa,
            mode=plan.mode,
        )
        self.rendezvous = RendezvousServer(size)
        self.membership = MembershipServer(plan.rules(size), self._policy)
        self.duties.spawn(self.membership.run())
        self._connections.spawn(
            handshake.admit(self._listener, launcher_credentials(secret), plan.size, self._take)
        )
        self._console.open_files(size)

    @property
    def is_ending(self) -> bool:
        return self._ending.done()

    def end(self, ending: Ending) -> None:
        """Only the first cause counts. What follows it is its consequence."""
        if not self.is_ending:
            self._ending.set_result(ending)
            self.duties.cancel()

    def say(self, text: str) -> None:
        if not self.is_ending:
            self._outputs.spawn(self._console.say(text))

    def note(self, text: str) -> None:
        if self.plan.verbose:
            self.say(text)

    def start(self, carrier: Carrier, on_exit: Callable[[int], None]) -> subprocess.Popen[bytes]:
        """Raises OSError if it cannot be run."""
        self.note(f"running {shlex.join(carrier.command)}")
        with open(create_memory_file("input"), "w+b") as prepared:
            prepared.write(carrier.input or b"")
            prepared.seek(0)
            process = self.children.start(
                carrier.command,
                functools.partial(self._carrier_exited, on_exit),
                env=os.environ | carrier.variables,
                stdin=None if carrier.input is None else prepared,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        assert process.stdout
        self._outputs.spawn(self._show_diagnostics(process.stdout))
        return process

    def welcome(self, supervisor: Supervisor) -> None:
        if self.is_ending:
            supervisor.abandon()
            return
        greeting = supervisor.greeting
        self.note(f"{greeting.host} is ready to run {name_ranks(greeting.ranks)}")
        self._policy.welcome(supervisor)

    def hear(self, supervisor: Supervisor, report: dict[str, Any]) -> None:
        host, rank = supervisor.greeting.host, report["rank"]
        if "bound" in report:
            self.note(f"rank {rank} on {host} is bound to {report['bound']}")
        elif "unbound" in report:
            self._warn_once(f"--bind-to-numa leaves ranks on {host} unbound: {report['unbound']}.")
        elif not self.is_ending:
            how = report.get("reason") or _processes.describe_exit(report["code"])
            self._policy.rank_exited(supervisor, rank, report["code"], how)

    def hung_up(self, supervisor: Supervisor) -> None:
        if not self.is_ending:
            self._policy.hung_up(supervisor)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._outputs.spawn(self._console.say(text))

    def _take(self, rank: int, channel: Channel, connection: socket.socket) -> None:
        if channel == Channel.SUPERVISOR:
            self.supervisors.take_control(rank, connection, self)
        elif channel == Channel.OUTPUT:
            self.supervisors.take_output(rank, connection)
            self._outputs.spawn(self._show_output(rank, connection))
        elif channel in (Channel.MEMBERSHIP, Channel.LIFELINE):
            self._connections.spawn(self.membership.serve(rank, channel, connection))
        else:
            self._connections.spawn(self.rendezvous.serve(rank, connection))

    async def _show_output(self, rank: int, connection: socket.socket) -> None:
        with self._console.serving(rank):
            await receive_output(connection, self._console.show)

    async def _show_diagnostics(self, pipe: IO[bytes]) -> None:
        async for piece in read_pieces(pipe):
            ending = self._ending.result() if self.is_ending else None
            if self.plan.verbose or not ending or not ending.status or ending.carriers_explain:
                await self._console.show_diagnostics(piece)

    def _carrier_exited(self, on_exit: Callable[[int], None], code: int) -> None:
        if code > 0:
            self._carrier_status = self._carrier_status or code
        if not self.is_ending:
            on_exit(code)

    def _crashed(self, error: BaseException) -> None:
        self.end(Ending(1, f"internal error: {error!r}"))

    def _signalled(self, number: int) -> None:
        message = f"stopped the job on {_processes.signal_name(number)}."
        self.end(Ending(128 + number, message, number, _GRACE_AFTER_SIGNAL_SECONDS))
        if not self._interrupted.done():
            self._interrupted.set_result(None)

    def _output_failed(self, error: OSError) -> None:
        status = 128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
        where = f" to {error.filename}" if error.filename else ""
        ending = Ending(status, f"cannot write the job's output{where}: {error.strerror}.")
        if not isinstance(error, BrokenPipeError):
            self._lost_output = ending
        self.end(ending)

    async def _shut_down(self, ending: Ending) -> int:
        all_answered = await stop_supervisors(self.supervisors, ending)
        await self._unless_interrupted(one.gone for one in self.supervisors.present())
        # Carriers follow their supervisors, unless they never got there or cannot reach them.
        if (all_answered or ending.carriers_explain) and not self._policy.awaits_supervisors():
            await self.children.wait(ending.stage_seconds * (3 if ending.carriers_explain else 1))
        status = (ending.carriers_explain and self._carrier_status) or ending.status
        await stop_descendants(self.children, ending)
        await self._unless_interrupted(self._outputs.running)
        if not status and self._lost_output:  # The last lines are written after the ranks exit.
            ending, status = self._lost_output, self._lost_output.status
        if ending.message:
            await self._unless_interrupted([self._outputs.spawn(self._console.say(ending.message))])
        return status

    async def _unless_interrupted(self, awaited: Iterable[asyncio.Future[None]]) -> None:
        """Output may wait for a pager as long as the user likes."""
        finished = asyncio.create_task(wait_for_all(list(awaited), None))
        await asyncio.wait([finished, self._interrupted], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([finished], timeout=STAGE_SECONDS)
