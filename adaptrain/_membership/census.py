"""What the arbiter knows of each worker. All times are on its own clock."""

from dataclasses import dataclass

from adaptrain._membership.groups import by_host
from adaptrain._membership.messages import NO_CHANGE, Message


@dataclass(eq=False)
class Worker:
    id: int
    host: str
    # None until it has said hello.
    heard_at: float | None = None
    failure_timeout: float = 0.0
    # Its request, while it waits for an answer.
    arrival: Message | None = None
    is_dismissed: bool = False
    # It has shut down, and has not been wired since.
    has_left: bool = False
    # What it has been told in this epoch.
    change: int = NO_CHANGE

    @property
    def request(self) -> Message:
        assert self.arrival is not None
        return self.arrival

    def is_silent(self, now: float, share: float = 1.0) -> bool:
        """For that share of its failure timeout."""
        return self.heard_at is not None and now - self.heard_at >= share * self.failure_timeout


@dataclass(frozen=True)
class Departure:
    """A worker that has hung up, until its exit status is known."""

    at: float
    was_member: bool
    had_left: bool


class Census:
    def __init__(self) -> None:
        # All that may yet take part, oldest first.
        self.workers: dict[int, Worker] = {}
        # Those of them that have been answered, in the order of their ranks.
        self.members: list[Worker] = []
        # Why each of the others is refused.
        self.gone: dict[int, str] = {}
        self.departures: dict[int, Departure] = {}
        # Those that have said that they shut down, and have not been answered since.
        self.leavers: set[int] = set()

    def remove(self, worker: Worker, reason: str) -> None:
        del self.workers[worker.id]
        self.gone[worker.id] = reason
        if worker in self.members:
            self.members.remove(worker)

    def outsiders(self) -> list[Worker]:
        inside = set(self.members)
        return [worker for worker in self.workers.values() if worker not in inside]

    def staying(self) -> list[Worker]:
        return [member for member in self.members if not member.is_dismissed]

    def seated_after(self, seated: list[Worker], newcomers: list[Worker]) -> list[Worker]:
        """Both, in the order of their ranks. A job's first workers keep the launcher's order."""
        if not seated:
            return newcomers
        order = by_host([worker.host for worker in newcomers], seated[-1].host)
        return seated + [newcomers[place] for place in order]
