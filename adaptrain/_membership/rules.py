"""What the launcher asks of the membership protocol, and what it is told in return."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Rules:
    # "fixed", "elastic" or "carry-on".
    mode: str
    first_size: int
    min_size: int
    max_size: int | None
    failure_timeout: float
    start_timeout: float
    elastic_timeout: float
    reset_limit: int | None


class Events(Protocol):
    def dropped(self, worker: int, reason: str) -> None:
        """It is silent or cut off. Kill it if it can be reached."""

    def departed(self, worker: int) -> None:
        """It has hung up, so nobody watches it from now until its exit is reported."""

    def formed(self, epoch: int, workers: list[int]) -> None:
        """In the order of their ranks."""

    def waiting(self, message: str) -> None:
        """For the user."""

    def gave_up(self, reason: str) -> None:
        """End the job."""

    def blamed(self, worker: int, reason: str, silent: list[int]) -> None:
        """In a fixed job: its engine has found these ranks silent."""
