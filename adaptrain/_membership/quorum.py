"""Whether there are enough workers to go on, and how long the job waits for more."""

from dataclasses import dataclass

from adaptrain._membership.census import Census, Worker
from adaptrain._membership.rules import Rules

# An exit status usually follows a closed lifeline at once, and makes for a better message.
_EXIT_STATUS_SECONDS = 1.0
_LEAST_QUIET_SECONDS = 20.0
_NO_STATE = "no worker that has the training state is left"


@dataclass(frozen=True)
class Shortage:
    # Unless it is final, this is news for the user, or empty.
    reason: str
    is_final: bool = False


class Quorum:
    def __init__(self, rules: Rules, census: Census) -> None:
        self._rules, self._census = rules, census
        self.epochs = 0
        # Whether a member has exited with status 0, so that the job is drawing to its close.
        self.has_finished = False
        self._first_arrival: float | None = None
        self._short_since: float | None = None
        self._awaiting_since: float | None = None
        self._said = ""

    def stop_waiting(self) -> None:
        self._short_since, self._awaiting_since, self._said = None, None, ""

    def awaited(self, now: float) -> list[Worker]:
        """The first workers that have yet to call init(), once one has."""
        if self.epochs:
            return []
        if self._first_arrival is None:
            self._first_arrival = now
        return [one for one in self._census.outsiders() if not one.arrival and self._founds(one)]

    def overdue(self, absent: Worker, now: float) -> str:
        seconds = self._rules.start_timeout
        if self.epochs or self._first_arrival is None or now - self._first_arrival < seconds:
            return ""
        advice = "If the job is only slow to start, raise --start-timeout"
        return f"it did not call init() in {seconds:g} s. {advice}" if self._founds(absent) else ""

    def _founds(self, worker: Worker) -> bool:
        # Not its replacements, of which there might be no end.
        return worker.id < self._rules.first_size and not worker.is_dismissed

    def await_workers(self, missing: list[Worker], now: float) -> str:
        """News for the user, or nothing."""
        if self._awaiting_since is None:
            self._awaiting_since = now
        if now - self._awaiting_since < max(2 * self._rules.failure_timeout, _LEAST_QUIET_SECONDS):
            return ""
        hosts = ", ".join(dict.fromkeys(worker.host for worker in missing))
        return self._once(f"waiting for {_workers(len(missing))} on {hosts}, still busy")

    def hopeless(self, now: float) -> str:
        """Why the job cannot go on, whoever comes."""
        census, rules = self._census, self._rules
        # A command that never calls init() may end as it likes.
        if self.has_finished or self._first_arrival is None:
            return ""
        if rules.mode == "carry-on":
            recent = [
                one for one in census.departures.values() if now - one.at < _EXIT_STATUS_SECONDS
            ]
            if self._unlost() < rules.min_size and not recent:
                return self._too_few(self._unlost())
        elif self.epochs and not census.members and not self._may_have_finished():
            return _NO_STATE
        return ""

    def shortage(self, group: list[Worker], now: float) -> Shortage | None:
        """Why this group, which is all that there is for now, may not go on."""
        rules = self._rules
        if not group:
            return Shortage("")
        if self.epochs and not group[0].request["has_state"]:
            if self._may_have_finished():
                return self._wait(_NO_STATE, now, is_news=False)
            return Shortage(_NO_STATE, is_final=True)
        if rules.reset_limit is not None and self.epochs > rules.reset_limit:
            limit = f"--reset-limit allows {rules.reset_limit}"
            return Shortage(f"the job needs reset number {self.epochs}, but {limit}", is_final=True)
        if self.has_finished:
            return None
        if rules.mode == "carry-on":
            return Shortage("") if self._unlost() < rules.min_size else None
        return self._wait(self._too_few(len(group)), now) if len(group) < rules.min_size else None

    def _unlost(self) -> int:
        """A rank that has shut down counts until it turns out to have failed."""
        departures = self._census.departures.values()
        unexpected = self._rules.first_size - len(self._census.workers) - len(self._census.gone)
        return (
            len(self._census.workers) + max(unexpected, 0) + sum(one.had_left for one in departures)
        )

    def _may_have_finished(self) -> bool:
        return any(one.was_member for one in self._census.departures.values())

    def _too_few(self, count: int) -> str:
        return f"the job has {_workers(count)}, but needs {self._rules.min_size} (--min-np)"

    def _wait(self, reason: str, now: float, is_news: bool = True) -> Shortage:
        seconds = self._rules.elastic_timeout
        if self._short_since is None:
            self._short_since = now
        if now - self._short_since >= seconds:
            return Shortage(f"{reason}, after waiting {seconds:g} s (--elastic-timeout)", True)
        return Shortage(self._once(f"{reason}. Waiting up to {seconds:g} s") if is_news else "")

    def _once(self, news: str) -> str:
        is_new, self._said = news != self._said, news
        return news if is_new else ""


def _workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"
