"""A long run with a kill and a replacement at every interval."""

from __future__ import annotations

import time
from collections.abc import Iterator

import psutil

from adaptrain.launch._bench.cases import Case, Event, Fault, Mode
from adaptrain.launch._bench.faults.drills import HOSTS, await_calm, await_recovery, training
from adaptrain.launch._bench.faults.journal import Worker
from adaptrain.launch._bench.faults.trial import Trial
from adaptrain.launch._bench.faults.watched_job import WatchedJob

_LOOKS, _LOOKING_SECONDS = 5, 0.5


def measure_soak(case: Case, fault: Fault, mode: Mode) -> Iterator[Trial]:
    """The fault-free rate is that of one interval before the kills and one after them.

    All hosts but the last are struck in turn, so the first victims are each rank 0. The last
    host's worker is the *witness*, which lives throughout.
    """
    with training(mode, fault) as job:
        team, _ = await_calm(job)
        witness = team[-1]
        victims = [worker.steps[-1].host for worker in team[:-1]]
        rates = [_calm_rate(job, witness, fault.interval_seconds)]
        usage, recoveries = [_usage(job, witness)], []
        start, first = time.monotonic(), witness.steps[-1].number
        for number in range(max(1, round(fault.soak_seconds / fault.interval_seconds))):
            host = victims[number % len(victims)]
            (victim,) = (worker for worker in team if worker.steps[-1].host == host)
            recoveries.append(await_recovery(job, team, victim, job.strike(victim, Event.KILL)))
            team = list(job.await_team(HOSTS, time.monotonic()))
            next_kill = start + (number + 1) * fault.interval_seconds
            job.watch(next_kill - _LOOKING_SECONDS - time.monotonic())
            usage.append(_usage(job, witness))
        seconds = time.monotonic() - start
        # A step that was rolled back and made again counts once.
        kept = {step.number: len(step.hosts) for step in witness.steps if step.number > first}
        rates.append(_calm_rate(job, witness, fault.interval_seconds))
        expected = seconds * sum(rates) / len(rates)
        details = {
            "seconds": seconds,
            "steps": len(kept),
            "fault_free_steps_per_second": rates,
            # Three ranks on shared cores step faster than four, but on fewer samples.
            "share_of_samples": sum(kept.values()) / len(HOSTS) / expected,
            "recovery_seconds": recoveries,
            "usage": usage,
        }
        yield Trial(len(kept) / expected, len(rates) / sum(rates), soak=details)


def _calm_rate(job: WatchedJob, witness: Worker, seconds: float) -> float:
    first = witness.steps[-1]
    job.watch(seconds)
    job.wait_until(lambda: witness.steps[-1] is not first, "a step")
    last = witness.steps[-1]
    return (last.number - first.number) / (last.finish - first.finish)


def _usage(job: WatchedJob, witness: Worker) -> dict[str, dict[str, int]]:
    """The least of a few looks, since each run of the discovery script holds more for a moment."""
    processes = {"rank": witness.process, "launcher": job.launcher}
    least: dict[str, dict[str, int]] = {name: {} for name in processes}
    for _ in range(_LOOKS):
        for name, process in processes.items():
            for measure, count in _look_at(process).items():
                least[name][measure] = min(count, least[name].get(measure, count))
        job.watch(_LOOKING_SECONDS / _LOOKS)
    return least


def _look_at(process: psutil.Process) -> dict[str, int]:
    return {
        "resident_bytes": process.memory_info().rss,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }
