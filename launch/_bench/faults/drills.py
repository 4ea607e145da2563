"""How each fault case runs, and what it takes for its figure."""

from __future__ import annotations

import contextlib
import itertools
import random
import re
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

import psutil

from adaptrain.launch._bench.cases import Case, Event, Fault, Mode
from adaptrain.launch._bench.faults.journal import Step, Worker
from adaptrain.launch._bench.faults.trial import Trial
from adaptrain.launch._bench.faults.watched_job import WatchedJob
from adaptrain.launch._bench.rounds import WrongResultError

HOSTS = (1, 2, 3, 4)
WORKER_ARGUMENTS = ["-m", "adaptrain.launch._bench.worker.fault_training"]
# A host whose rank has failed is otherwise never used again.
_COOLDOWN = ["--blacklist-cooldown-range", "1", "1"]
_CALM_SECONDS = 1.0
_STEPS_AFTER_RECOVERY = 5
# Long enough to include the survey of the links that follows a change.
_SECONDS_AFTER_JOIN = 4.0


@contextlib.contextmanager
def training(mode: Mode, fault: Fault) -> Iterator[WatchedJob]:
    """A job that has been started, and whose weights are compared at the end."""
    with WatchedJob(HOSTS, fault.timeout_seconds) as job:
        job.start(mode, [*WORKER_ARGUMENTS, mode.value], _COOLDOWN if mode is Mode.ELASTIC else [])
        yield job
        if disagreement := job.journal.disagreement():
            raise WrongResultError(disagreement)


def await_calm(job: WatchedJob, hosts: Sequence[int] = HOSTS) -> tuple[list[Worker], float]:
    """Lets these hosts train for a moment. Returns their workers by rank, and a step's time."""
    job.journal.allow(sys.maxsize)
    team = list(job.await_team(hosts, time.monotonic()))
    since = time.monotonic()
    job.watch(_CALM_SECONDS)
    await_steps(job, team, 2)
    return team, statistics.median(_gaps(team[0].steps, since))


def await_steps(job: WatchedJob, team: Iterable[Worker], count: int) -> None:
    goals = {worker: len(worker.steps) + count for worker in team}
    job.wait_until(
        lambda: all(len(worker.steps) >= goal for worker, goal in goals.items()), "further steps"
    )


def await_recovery(job: WatchedJob, team: Sequence[Worker], victim: Worker, struck: float) -> float:
    """The time from the fault until every survivor has finished a step without the victim."""
    survivors = [worker for worker in team if worker is not victim]
    first_steps = job.await_team([worker.steps[-1].host for worker in survivors], struck)
    if set(first_steps) != set(survivors):
        raise WrongResultError("a survivor did not keep its process")
    return max(step.finish for step in first_steps.values()) - struck


def measure_recoveries(case: Case, fault: Fault, mode: Mode) -> Iterator[Trial]:
    """Every fault meets four ranks, so a job takes the next only if its victim is replaced."""
    numbers = range(case.rounds)
    for own in [[number] for number in numbers] if mode is Mode.CARRY_ON else [list(numbers)]:
        with training(mode, fault) as job:
            for number in own:
                yield _measure_recovery(job, case, fault, mode, number)


def measure_endings(case: Case, fault: Fault, mode: Mode) -> Iterator[Trial]:
    for number in range(case.rounds):
        with training(mode, fault) as job:
            team, usual = await_calm(job)
            rank, struck = _strike(job, case, fault, team, usual, number)
            status = job.await_exit()
            seconds = time.monotonic() - struck
            verdict = job.output.rstrip().rpartition("\n")[2]
            if not status or not re.match(rf"adaptrun: \D*rank {rank}\b", verdict):
                raise job.error(f"adaptrun exited with status {status}, not blaming rank {rank}")
            yield Trial(seconds, usual, rank)


def measure_joins(case: Case, fault: Fault, mode: Mode) -> Iterator[Trial]:
    """The last host leaves, and is offered again. All that follows counts, its start-up too."""
    with training(mode, fault) as job:
        await_calm(job)
        for _ in range(case.rounds):
            job.offer(HOSTS[:-1])
            others, _ = await_calm(job, HOSTS[:-1])
            offered = time.monotonic()
            job.offer(HOSTS)
            first_steps = job.await_team(HOSTS, offered)
            joined = time.monotonic()
            if not set(others) < set(first_steps):
                raise WrongResultError("a rank did not keep its process when a host joined")
            job.watch(_SECONDS_AFTER_JOIN)
            await_steps(job, first_steps, 2)
            usual = statistics.median(_gaps(others[0].steps, joined))
            longest = max(max(_gaps(worker.steps, offered)) for worker in others)
            copy = max(first_steps[worker].copy_seconds for worker in others)
            yield Trial(longest - usual, usual, copy_seconds=copy)


def measure_steps(job: WatchedJob, case: Case) -> Trial:
    """One round of fault-free steps, after which the job sleeps again."""
    done = max((one.steps[-1].number for one in job.journal.workers if one.steps), default=0)
    first, last = done + case.lead_in, done + case.lead_in + case.calls
    job.journal.allow(last)

    def finishes(number: int) -> list[float]:
        workers = job.journal.workers
        return [one.steps[number - 1].finish for one in workers if len(one.steps) >= number]

    job.wait_until(lambda: len(finishes(last)) == len(HOSTS), f"step {last}")
    if any(len(one.steps[-1].hosts) < len(HOSTS) for one in job.journal.workers):
        raise job.error("a rank was lost without a fault")
    return Trial((max(finishes(last)) - max(finishes(first))) / case.calls)


def _measure_recovery(job: WatchedJob, case: Case, fault: Fault, mode: Mode, number: int) -> Trial:
    team, usual = await_calm(job)
    rank, struck = _strike(job, case, fault, team, usual, number)
    victim = team[rank]
    if mode is Mode.TORCHRUN:
        team, seconds = _await_restart(job, team, struck)
    else:
        seconds = await_recovery(job, team, victim, struck)
        team.remove(victim)
    if fault.event is Event.CUT:
        job.set_link(victim.steps[-1].host, True)
    await_steps(job, team, _STEPS_AFTER_RECOVERY)
    return Trial(seconds, usual, rank)


def _await_restart(
    job: WatchedJob, team: Sequence[Worker], struck: float
) -> tuple[list[Worker], float]:
    """torchrun starts all ranks anew, from the last checkpoint."""
    for worker in team:
        worker.is_lost = True
    first_steps = job.await_team(HOSTS, struck)
    resumed = min(step.number for step in first_steps.values())
    for worker in team:
        worker.steps = [step for step in worker.steps if step.number < resumed]
    return list(first_steps), max(step.finish for step in first_steps.values()) - struck


def _strike(
    job: WatchedJob, case: Case, fault: Fault, team: Sequence[Worker], usual: float, number: int
) -> tuple[int, float]:
    """At a seeded point of a step. Returns the victim's rank, and the time."""
    assert fault.event
    rank = fault.ranks[number % len(fault.ranks)]
    job.watch(random.Random(f"{case.name} {number}").uniform(0, usual))
    try:
        return rank, job.strike(team[rank], fault.event)
    except psutil.NoSuchProcess:
        raise job.error(f"rank {rank} had ended before the fault") from None


def _gaps(steps: Sequence[Step], since: float) -> list[float]:
    """The time from each step to the next, for those that were finished after ``since``."""
    pairs = itertools.pairwise(step.finish for step in steps)
    return [later - earlier for earlier, later in pairs if later > since]
