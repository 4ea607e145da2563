"""What the table of the fault cases cannot show in one figure."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from adaptrain.launch._bench.cases import Event, Figure
from adaptrain.launch._bench.faults.trial import Trial
from adaptrain.launch._bench.results import Entry
from adaptrain.launch._bench.units import format_figure


def describe_trials(entry: Entry) -> Iterator[str]:
    case, trials = entry.case, entry.trials
    if not case.fault or not trials or case.figure is Figure.STEP:
        return
    subject = f"{case.name}: {entry.contender.name}"
    if case.figure is Figure.SHARE:
        yield from (f"{subject}: {line}" for line in _describe_soak(trials[0]))
        return
    usual = statistics.median(trial.usual_step_seconds or 0 for trial in trials)
    note = f"{subject}'s worst of {len(trials)} is {_time(max(entry.samples))}"
    if case.fault.event in (Event.FREEZE, Event.CUT):
        note += f", with a failure timeout of {case.fault.timeout_seconds:g} s"
    if copies := [trial.copy_seconds for trial in trials if trial.copy_seconds is not None]:
        note += f". The figures include {_time(statistics.median(copies))} for copying the state"
    yield f"{note}. A usual step takes {_time(usual)}."


def _describe_soak(trial: Trial) -> Iterator[str]:
    soak = trial.soak
    recoveries = soak["recovery_seconds"]
    rates = " and ".join(f"{rate:.1f}" for rate in soak["fault_free_steps_per_second"])
    yield (
        f"{soak['steps']:,} steps in {soak['seconds']:.0f} s with {len(recoveries)} kills, against "
        f"{rates} a second before and after. Counted in samples, the share is "
        f"{soak['share_of_samples']:.1%}. The slowest recovery took {_time(max(recoveries))}."
    )
    for process in ("rank", "launcher"):
        usage = [soak["usage"][moment][process] for moment in (0, 1, -1)]
        memory = ", ".join(format_figure("bytes", one["resident_bytes"]) for one in usage)
        descriptors, threads = (
            ", ".join(str(one[count]) for one in usage) for count in ("descriptors", "threads")
        )
        yield (
            f"the {process} at the start, after one kill and at the end: {memory} resident; "
            f"{descriptors} descriptors; {threads} threads."
        )


def _time(seconds: float) -> str:
    return format_figure("seconds", seconds)
