"""What a run found, and its JSON form."""

from __future__ import annotations

import dataclasses
import statistics
from dataclasses import dataclass, field
from typing import Any

from adaptrain.launch._bench.cases import Case
from adaptrain.launch._bench.cluster import Placement
from adaptrain.launch._bench.contenders import Contender
from adaptrain.launch._bench.faults.trial import Trial
from adaptrain.launch._bench.rounds import Round


@dataclass
class Entry:
    """One contender in one case. ``status`` is ``ok``, ``missing`` or ``failed``."""

    case: Case
    contender: Contender
    status: str = "ok"
    reason: str | None = None
    # The library's version and how it was configured, as rank 0 reports them.
    library: dict[str, Any] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    # Those between a slowdown and the first round that counts.
    settling_rounds: list[Round] = field(default_factory=list)
    # What a fault case has in place of rounds.
    trials: list[Trial] = field(default_factory=list)

    def withdraw(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason
        self.rounds, self.settling_rounds, self.trials = [], [], []

    @property
    def samples(self) -> list[float]:
        return [one.sample(self.case) for one in self.rounds] + [one.sample for one in self.trials]

    @property
    def settling_samples(self) -> list[float]:
        return [one.sample(self.case) for one in self.settling_rounds]

    @property
    def value(self) -> float | None:
        if not self.samples:
            return None
        summarise = statistics.fmean if self.case.statistic == "mean" else statistics.median
        return summarise(self.samples)


@dataclass(frozen=True)
class Simulation:
    """Simulated tails in one setting, by contender. None of them is a measurement."""

    hosts: int
    # "one late" or "all together", or the testbed's case that it repeats.
    scenario: str
    seconds: dict[str, float]
    # Whether real values were summed and checked, or only their sizes moved.
    with_data: bool
    testbed_seconds: float | None = None

    @property
    def ratio_to_ring(self) -> float | None:
        ring = self.seconds.get("adaptrain-ring")
        return ring / self.seconds["adaptrain"] if ring else None

    @property
    def error_percent(self) -> float | None:
        measured = self.testbed_seconds
        return 100 * (self.seconds["adaptrain"] / measured - 1) if measured else None

    def to_json(self) -> dict[str, Any]:
        derived = {"ratio_to_ring": self.ratio_to_ring, "error_percent": self.error_percent}
        return dataclasses.asdict(self) | derived


@dataclass
class CaseResult:
    case: Case
    entries: list[Entry] = field(default_factory=list)
    placement: Placement | None = None
    skipped: str | None = None
    simulations: list[Simulation] = field(default_factory=list)
    # For a slowdown: adaptrain's figure with the link slow from the start, if that case has run.
    steady_value: float | None = None

    def entry_of(self, contender: str | None) -> Entry | None:
        """The entry of that contender, if it has a figure."""
        measured = (entry for entry in self.entries if entry.value)
        return next((entry for entry in measured if entry.contender.name == contender), None)

    @property
    def fastest_peer(self) -> Entry | None:
        peers = [entry for entry in self.entries if entry.contender.is_peer and entry.value]
        return min(peers, key=lambda entry: entry.value or 0, default=None)

    @property
    def clock_error_seconds(self) -> float:
        errors = (one.clock_error_seconds for entry in self.entries for one in entry.rounds)
        return max(errors, default=0.0)

    def ratio(self, entry: Entry) -> float | None:
        """The figure of the fastest peer, or of the case's baseline, over the entry's."""
        peer = self.fastest_peer or self.entry_of(self.case.baseline)
        return peer.value / entry.value if peer and peer.value and entry.value else None

    def to_json(self) -> dict[str, Any]:
        parameters = dataclasses.asdict(self.case)
        peer = self.fastest_peer
        return {
            **{key: parameters.pop(key) for key in ("name", "summary", "figure")},
            "unit": self.case.figure.unit,
            "statistic": self.case.statistic,
            "parameters": parameters,
            "placement": dataclasses.asdict(self.placement) if self.placement else None,
            "skipped": self.skipped,
            "fastest_peer": peer.contender.name if peer else None,
            "steady_value": self.steady_value,
            "simulations": [one.to_json() for one in self.simulations],
            "contenders": {
                entry.contender.name: {
                    "status": entry.status,
                    "reason": entry.reason,
                    "value": entry.value,
                    "ratio": self.ratio(entry),
                    "samples": entry.samples,
                    "settling_samples": entry.settling_samples,
                    "library": entry.library,
                    "rounds": [dataclasses.asdict(one) for one in entry.rounds],
                    "trials": [dataclasses.asdict(one) for one in entry.trials],
                }
                for entry in self.entries
            },
        }
