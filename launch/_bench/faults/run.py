"""Runs a fault case for each of its contenders. One that fails leaves the others to go on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from adaptrain.launch._bench.cases import Case, Fault, Figure
from adaptrain.launch._bench.cluster import TESTBED_RATE, Placement
from adaptrain.launch._bench.faults import drills
from adaptrain.launch._bench.faults.soak import measure_soak
from adaptrain.launch._bench.job import JobError
from adaptrain.launch._bench.results import CaseResult, Entry
from adaptrain.launch._bench.rounds import WrongResultError

_DRILLS = {
    Figure.RECOVERY: drills.measure_recoveries,
    Figure.ENDING: drills.measure_endings,
    Figure.PAUSE: drills.measure_joins,
    Figure.SHARE: measure_soak,
}


def run_fault_case(case: Case, fault: Fault, entries: list[Entry]) -> CaseResult:
    running = [entry for entry in entries if entry.status == "ok"]
    if case.figure is Figure.STEP:
        _take_turns(case, fault, running)
    else:
        for entry in running:
            with _answerable(entry):
                entry.trials = list(_DRILLS[case.figure](case, fault, entry.contender.mode))
    hosts = {f"host{host}": 1 for host in drills.HOSTS}
    return CaseResult(case, entries, Placement("testbed", hosts, TESTBED_RATE))


def _take_turns(case: Case, fault: Fault, entries: Sequence[Entry]) -> None:
    with contextlib.ExitStack() as jobs:
        turns = []
        for entry in entries:
            jobs.enter_context(_answerable(entry))
            job = jobs.enter_context(drills.training(entry.contender.mode, fault))
            turns.append((entry, job))
            # Before the next job starts, so that this one surveys idle links.
            with _answerable(entry):
                drills.measure_steps(job, case)
        for _ in range(case.rounds):
            # Rotating the order spreads whatever it costs to go first.
            turns = turns[1:] + turns[:1]
            for entry, job in turns:
                if entry.status == "ok":
                    with _answerable(entry):
                        entry.trials.append(drills.measure_steps(job, case))


@contextlib.contextmanager
def _answerable(entry: Entry) -> Iterator[None]:
    try:
        yield
    except (JobError, WrongResultError) as error:
        entry.withdraw("failed", str(error))
