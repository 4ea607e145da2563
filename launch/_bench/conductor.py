"""Runs cases: keeps the jobs that they need alive, and interleaves the contenders' rounds."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from adaptrain.launch._bench.cases import GIB, Case, Framework
from adaptrain.launch._bench.cluster import Placement, UnsuitableClusterError, place
from adaptrain.launch._bench.contenders import Contender, Library, missing_reason
from adaptrain.launch._bench.job import Job, JobError
from adaptrain.launch._bench.protocol import Address
from adaptrain.launch._bench.results import CaseResult, Entry
from adaptrain.launch._bench.rounds import WrongResultError, run_round


class Conductor:
    """A context manager. A contender that fails is recorded as failed, and the others go on."""

    def __init__(
        self, contenders: Sequence[Contender], user_slots: Mapping[str, int] | None = None
    ) -> None:
        self._contenders = contenders
        self._user_slots = user_slots
        self._missing_reason = functools.cache(missing_reason)
        self._jobs: dict[str, Job] = {}
        self._jobs_serve: tuple[Placement, Framework, bool] | None = None

    def __enter__(self) -> Conductor:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close_jobs(at_once=error_type is not None)

    def run(self, case: Case) -> CaseResult:
        entries = [Entry(case, one) for one in self._contenders if one.enters(case)]
        for entry in entries:
            if reason := self._missing_reason(entry.contender.library):
                entry.withdraw("missing", reason)
        try:
            placement = place(case, self._user_slots)
            self._start_jobs(case, placement, entries)
            self._check_memory(case, entries)
        except UnsuitableClusterError as reason:
            return CaseResult(case, skipped=str(reason))

        for entry in _running(entries):
            with self._job_of(entry, entries) as job:
                entry.library = _prepare(job, case, entry.contender)
        for number in range(-case.warm_up_rounds, case.rounds):
            # Rotating the order spreads whatever it costs to go first.
            first = number % len(entries)
            for entry in _running(entries[first:] + entries[:first]):
                with self._job_of(entry, entries) as job:
                    record = run_round(job, case, entry.contender, number)
                    if number >= 0:
                        entry.rounds.append(record)
        return CaseResult(case, entries, placement)

    def _start_jobs(self, case: Case, placement: Placement, entries: list[Entry]) -> None:
        purpose = (placement, case.framework, case.figure.is_resource)
        if self._jobs_serve != purpose:
            self._close_jobs()
            self._jobs_serve = purpose
        for entry in _running(entries):
            if entry.contender.job_name not in self._jobs:
                self._jobs[entry.contender.job_name] = Job(entry.contender, placement)
        for entry in _running(entries):
            with self._job_of(entry, entries) as job:
                if not job.seats:
                    job.join()

    def _check_memory(self, case: Case, entries: list[Entry]) -> None:
        seats = [
            seat
            for entry in _running(entries)
            for seat in self._jobs[entry.contender.job_name].seats
        ]
        tensors_on = collections.Counter(seat.kernel for seat in seats)
        for seat in seats:
            # A quarter more, for the libraries' own buffers.
            needed = 1.25 * tensors_on[seat.kernel] * case.tensor_bytes * case.tensors
            if needed > seat.available_bytes:
                raise UnsuitableClusterError(
                    f"it needs {needed / GIB:.1f} GiB of memory, but {seat.host} has "
                    f"{seat.available_bytes / GIB:.1f} GiB available"
                )

    @contextlib.contextmanager
    def _job_of(self, entry: Entry, entries: list[Entry]) -> Iterator[Job]:
        name = entry.contender.job_name
        try:
            yield self._jobs[name]
        except WrongResultError as error:
            entry.withdraw("failed", str(error))
        except JobError as error:
            self._jobs.pop(name).close(at_once=True)
            entry.withdraw("failed", str(error))
            for other in _running(entries):
                if other.contender.job_name == name:
                    other.withdraw("failed", f"its job ended when {entry.contender.name} failed")

    def _close_jobs(self, *, at_once: bool = False) -> None:
        for job in self._jobs.values():
            job.dismiss()
        while self._jobs:
            self._jobs.popitem()[1].close(at_once=at_once)


def _running(entries: list[Entry]) -> Iterator[Entry]:
    """Lazy, so that an entry that has just lost its job is passed over."""
    return (entry for entry in entries if entry.status == "ok")


def _prepare(job: Job, case: Case, contender: Contender) -> dict[str, object]:
    addresses = _meeting_places(job, contender.library)
    descriptions: list[dict[str, object]] = job.call("prepare", case, contender, addresses)
    return descriptions[0]


def _meeting_places(job: Job, library: Library) -> list[Address]:
    """What the library's ranks must be told to find each other: a store, or each one's port."""
    if library in (Library.GLOO, Library.DDP, Library.BACKEND):
        return job.call("open_store")[:1]
    return job.call("reserve_port") if library is Library.MWMS else []
