"""What elastic jobs and those that carry on have in common: a lost worker need not end them."""

import abc
import asyncio
import itertools
from collections.abc import Iterable

from adaptrain.launch import _processes
from adaptrain.launch._job.ending import Ending
from adaptrain.launch._job.job import Job
from adaptrain.launch._job.supervisors import Supervisor
from adaptrain.launch._job.workers import Worker, Workers

# The first workers wait this long for each other's hosts, so that their variables agree.
_SEATING_SECONDS = 5.0


def count_ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def in_order_of_ranks(workers: Iterable[Worker]) -> list[int]:
    return [one.id for one in sorted(workers, key=lambda one: (one.seniority or 0, one.id))]


class Tolerant(abc.ABC):
    def __init__(self, job: Job) -> None:
        assert job.plan.tolerance
        self._job, self._tolerance = job, job.plan.tolerance
        self._workers = Workers(job, self._lose)
        # Of the latest epoch, in the order of their ranks. Some may have gone since.
        self._members: list[int] = []
        self._seniorities = itertools.count()
        self._finished: list[Worker] = []
        # Of a worker whose work nobody has taken over, as the rest have not regrouped since.
        self._late_failure: Ending | None = None
        self._holds_seats = True
        self._loss_at_hand: Ending | None = None

    @abc.abstractmethod
    def _make_up_for(self, worker: Worker) -> str:
        """Acts on a loss. Returns any more that the user should know of it, as sentences."""

    @abc.abstractmethod
    def _can_grow(self) -> bool: ...

    def awaits_supervisors(self) -> bool:
        return any(not one.supervisor for one in self._workers.live.values())

    def finishers(self) -> list[int]:
        return in_order_of_ranks(self._finished)

    def welcome(self, supervisor: Supervisor) -> None:
        self._workers.welcome(supervisor)
        self._seat()

    def rank_exited(self, supervisor: Supervisor, rank: int, code: int, how: str) -> None:
        if not (worker := self._workers.live.get(rank)):
            return
        if code:
            self._lose(worker, _processes.shell_status(code), f"it {how}")
        else:
            self._job.note(f"{self._name(worker)} {how}")
            self._succeeded(worker)

    def hung_up(self, supervisor: Supervisor) -> None:
        if worker := self._workers.live.get(supervisor.greeting.ranks[0]):
            self._lose(worker, 1, "its supervisor was killed, or its host is out of reach")

    def dropped(self, worker: int, reason: str) -> None:
        if worker in self._workers.live and not self._job.is_ending:
            self._lose(self._workers.live[worker], 1, reason.removesuffix("."))

    def departed(self, worker: int) -> None:
        # A process may take as long to exit as it likes, but only while its host is there.
        if (known := self._workers.live.get(worker)) and known.supervisor:
            known.supervisor.watch_host(self._job.plan.settings.failure_timeout_seconds)

    def formed(self, epoch: int, workers: list[int]) -> None:
        self._members = list(workers)
        self._late_failure = None
        for rank, member in enumerate(workers):
            if worker := self._workers.live.get(member):
                if worker.rank is None or self._tolerance.mode == "elastic":
                    worker.rank = rank
                if worker.seniority is None:
                    worker.seniority = next(self._seniorities)

    def waiting(self, message: str) -> None:
        self._job.say(message)

    def gave_up(self, reason: str) -> None:
        if self._finished and not self._members:
            return  # The command may need no init(). If it does, the server's refusal will fail it.
        reason = reason.removesuffix(".") + "."
        if loss := self._loss_at_hand:
            self._job.end(Ending(loss.status, f"{loss.message} {reason[:1].upper()}{reason[1:]}"))
        else:
            self._job.end(Ending(1, reason))

    def blamed(self, worker: int, reason: str, silent: list[int]) -> None:
        self._job.note(f"worker {worker} has failed: {reason}")

    async def _stop_holding_seats(self) -> None:
        await asyncio.sleep(min(_SEATING_SECONDS, self._job.plan.start_timeout_seconds / 4))
        self._holds_seats = False
        self._seat()

    def _seat(self) -> None:
        if not (self._holds_seats and self.awaits_supervisors()):
            self._holds_seats = False
            self._workers.seat(self._lineup())

    def _lineup(self) -> list[Worker]:
        """The job as it will probably be, in the order of its ranks."""
        return list(self._workers.live.values())

    def _name(self, worker: Worker) -> str:
        if worker.rank is None:
            return f"worker {worker.id} on {worker.hostname}"
        tag = "" if worker.rank == worker.id else f" (worker {worker.id})"
        return f"rank {worker.rank}{tag} on {worker.hostname}"

    def _survivors(self) -> list[int]:
        """The members that are left, or before the first epoch all who may become one."""
        live = self._workers.live
        return [one for one in self._members if one in live] if self._members else list(live)

    def _leads(self, worker: Worker) -> bool:
        """Whether it is the lowest member that is to stay."""
        live = self._workers.live
        staying = (live[one] for one in self._members if one in live and not live[one].is_dismissed)
        return worker is next(staying, None)

    def _succeeded(self, worker: Worker) -> None:
        self._finished.append(worker)
        self._workers.remove(worker)
        self._job.membership.exited(worker.id, True)
        self._end_if_all_are_gone()

    def _lose(self, worker: Worker, status: int, reason: str) -> None:
        loss = Ending(status, f"lost {self._name(worker)}: {reason}.")
        # After the job's last call, the lowest rank is the one that saves the result.
        was_needed = worker.id in self._survivors() if self._finished else self._leads(worker)
        self._workers.remove(worker)
        remark = self._make_up_for(worker)
        if was_needed:
            self._late_failure = self._late_failure or loss
        if obstacle := self._obstacle():
            self._job.end(Ending(status, f"{loss.message} {obstacle}"))
            return
        self._end_if_all_are_gone()
        self._job.say(" ".join(filter(None, (loss.message, self._outlook(), remark))))
        self._loss_at_hand = loss
        self._job.membership.exited(worker.id, False)
        self._loss_at_hand = None
        self._seat()

    def _obstacle(self) -> str | None:
        """Why the job can never go on, if so."""
        if self._finished:
            return None
        if not self._survivors():
            return "No rank is left."
        left, least = len(self._workers.live), self._tolerance.min_size
        if left < least and not self._can_grow():
            return f"That leaves {count_ranks(left)} for good, and --min-np is {least}."
        return None

    def _outlook(self) -> str:
        left, least = len(self._survivors()), self._tolerance.min_size
        if left < least and not self._finished:
            return f"{count_ranks(left)} {'waits' if left == 1 else 'wait'} for --min-np {least}."
        return f"{count_ranks(left)} {'goes' if left == 1 else 'go'} on."

    def _end_if_all_are_gone(self) -> None:
        if self._finished and not self._workers.live:
            self._job.end(self._late_failure or Ending(0))
