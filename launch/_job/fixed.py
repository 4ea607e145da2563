"""A job that needs all of its ranks: the first failure ends it."""

import asyncio
import functools
import signal

from adaptrain._bootstrap.exchange import Deadline, name_ranks
from adaptrain.launch import _processes
from adaptrain.launch._job.ending import Ending
from adaptrain.launch._job.job import Job
from adaptrain.launch._job.seating import start_ranks
from adaptrain.launch._job.supervisors import Supervisor
from adaptrain.launch._seats import seat_variables
from adaptrain.launch._starter import Carrier

# A silent rank may heed no signal but SIGKILL, and its host may not answer at all. The job is to be
# gone within a second even so, and the respite and up to three stages must fit into that.
_RESPITE_SECONDS = 0.3
_HURRIED_STAGE_SECONDS = 0.1


class Fixed:
    def __init__(self, job: Job) -> None:
        self._job, self._plan = job, job.plan
        self._supervisors: list[Supervisor] = []
        self._absent = set(range(job.plan.size))
        self._unfinished = set(range(job.plan.size))
        self._first_finished: str | None = None

    async def run(self) -> None:
        job = self._job
        job.begin(self._plan.size)
        for carrier in self._plan.starter.carriers(job.briefing, job.scratch):
            if not job.is_ending:
                self._start(carrier)
        await asyncio.sleep(self._plan.start_timeout_seconds)
        if self._absent:
            hosts = [one.host for one in self._plan.placements if self._absent & set(one.ranks)]
            awaited = f"{name_ranks(self._absent)} on {', '.join(hosts)} to start"
            job.end(Ending(1, str(Deadline(self._plan.start_timeout_seconds).error(awaited))))

    def awaits_supervisors(self) -> bool:
        return bool(self._absent)

    def finishers(self) -> list[int]:
        return [rank for rank in range(self._plan.size) if rank not in self._unfinished]

    def welcome(self, supervisor: Supervisor) -> None:
        self._supervisors.append(supervisor)
        self._absent.difference_update(supervisor.greeting.ranks)
        if self._absent:
            return
        # From where the supervisors are and not from the plan, which --mpi-args may overrule.
        hosts: dict[tuple[str, str], list[int]] = {}
        for greeting in (one.greeting for one in self._supervisors):
            hosts.setdefault((greeting.host, greeting.network), []).extend(greeting.ranks)
        seats = seat_variables((name, ranks) for (name, _), ranks in hosts.items())
        start_ranks(self._supervisors, seats, self._plan.starter)

    def rank_exited(self, supervisor: Supervisor, rank: int, code: int, how: str) -> None:
        job, who = self._job, f"rank {rank} on {supervisor.greeting.host}"
        if code:
            job.end(Ending(_processes.shell_status(code), f"{who} {how}."))
            return
        job.note(f"{who} {how}")
        self._first_finished = self._first_finished or who
        job.rendezvous.rank_exited(rank)
        job.membership.exited(rank, True)
        self._unfinished.discard(rank)
        if not self._unfinished:
            job.end(Ending(0))

    def hung_up(self, supervisor: Supervisor) -> None:
        if lost := self._unfinished.intersection(supervisor.greeting.ranks):
            ranks = f"{name_ranks(lost)} on {supervisor.greeting.host}"
            message = self._plan.starter.describe_loss(ranks, self._first_finished)
            self._job.end(Ending(1, message, carriers_explain=True))

    def blamed(self, worker: int, reason: str, silent: list[int]) -> None:
        hosts: dict[str, list[int]] = {}
        for greeting in (one.greeting for one in self._supervisors):
            if ranks := self._unfinished.intersection(silent, greeting.ranks):
                hosts.setdefault(greeting.host, []).extend(ranks)
        if hosts:
            who = ", and ".join(f"{name_ranks(ranks)} on {host}" for host, ranks in hosts.items())
            seconds = self._plan.settings.failure_timeout_seconds
            self._end_hastily(
                f"{who} fell silent: frozen or cut off, as rank {worker} found within the "
                f"failure timeout of {seconds:g} s."
            )

    def dropped(self, worker: int, reason: str) -> None:
        self.blamed(worker, reason, [worker])

    def departed(self, worker: int) -> None:
        """The ranks of a fixed job keep no line to the launcher."""

    def formed(self, epoch: int, workers: list[int]) -> None:
        """The ranks of a fixed job are the same in every epoch."""

    def waiting(self, message: str) -> None:
        self._job.say(message)

    def gave_up(self, reason: str) -> None:
        self._job.end(Ending(1, reason))

    def _end_hastily(self, message: str) -> None:
        self._job.end(
            Ending(
                1,
                message,
                signal.SIGKILL,
                grace_seconds=0,
                respite_seconds=_RESPITE_SECONDS,
                stage_seconds=_HURRIED_STAGE_SECONDS,
            )
        )

    def _start(self, carrier: Carrier) -> None:
        try:
            self._job.start(carrier, functools.partial(self._carrier_exited, carrier))
        except OSError as error:
            self._job.end(Ending(127, f"cannot run {carrier.name}: {error.strerror}."))

    def _carrier_exited(self, carrier: Carrier, code: int) -> None:
        # Supervisors that have reported speak for themselves, on their own connections.
        if absent := self._absent.intersection(carrier.ranks):
            message = (
                f"{carrier.name} {_processes.describe_exit(code)} before {name_ranks(absent)} "
                f"had started. {carrier.advice}"
            )
            status = _processes.shell_status(code) or 1
            self._job.end(Ending(status, message.strip(), carriers_explain=True))
