"""What the ranks tell each other before each attempt, and what all of them conclude from it.

They may have come for different reasons, so none may decide by what it alone has seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# How often a function may fail, with the same ranks and without progress, before that is final.
MAX_TRIES = 5


@dataclass(frozen=True)
class Call:
    """One of the program's calls of a function that `run` has wrapped."""

    number: int
    signature: str

    def is_over_before(self, other: "Call") -> bool:
        # Calls that look alike, as in a loop, can stand in for each other.
        return self.number < other.number and self.signature != other.signature


@dataclass(frozen=True)
class Report:
    process: str
    call: Call
    has_state: bool
    needs_sync: bool
    is_reset: bool
    # Why this rank's last attempt failed, if it did.
    failure: str
    # How many attempts in a row have ended without progress, and which processes made them.
    futile_tries: int
    tried_with: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    processes: tuple[str, ...]
    # The call that the job is in, and the ranks that have yet to reach it.
    call: Call
    behind: tuple[int, ...]
    # The lowest rank, or None if it lacks the job's state. Those that have it are ranked first.
    source: int | None
    needs_sync: bool
    is_reset: bool
    failures: tuple[str, ...]
    is_hopeless: bool


def judge(reports: Mapping[int, Report]) -> Verdict:
    """`reports` are by rank, in ascending order."""
    everyone = reports.values()
    processes = tuple(one.process for one in everyone)
    call = max((one.call for one in everyone), key=lambda call: call.number)
    lowest = min(reports)
    failures = tuple(dict.fromkeys(one.failure for one in everyone if one.failure))
    is_stuck = all(
        one.futile_tries >= MAX_TRIES and one.tried_with == processes for one in everyone
    )
    return Verdict(
        processes,
        call,
        behind=tuple(rank for rank, one in reports.items() if one.call.is_over_before(call)),
        source=lowest if reports[lowest].has_state else None,
        needs_sync=any(one.needs_sync for one in everyone),
        is_reset=any(one.is_reset for one in everyone),
        failures=failures,
        is_hopeless=is_stuck and bool(failures),
    )
