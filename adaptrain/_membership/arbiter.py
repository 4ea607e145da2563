"""Decides who is in the job. It does no I/O and reads no clock: `tick` tells it the time.

A *meeting* is open while a member waits for an answer. An answer starts a *round* of wiring, which
ends in an *epoch* or, if anything goes wrong, in another meeting.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from adaptrain._membership import disputes
from adaptrain._membership.census import Census, Departure, Worker
from adaptrain._membership.messages import (
    ADDITIONS,
    LONGEST_TICK_SECONDS,
    NO_CHANGE,
    REMOVALS,
    Message,
)
from adaptrain._membership.quorum import Quorum
from adaptrain._membership.rules import Events, Rules


@dataclass(frozen=True)
class Tell:
    worker: int
    message: Message
    is_last: bool = False


Decision = Tell | Callable[[Events], None]


@dataclass
class _Round:
    number: int
    workers: list[Worker]
    terms: Message
    dialled: set[int] = field(default_factory=set)


class Arbiter:
    """After each call, its owner carries out the `decisions` in order."""

    def __init__(self, rules: Rules) -> None:
        self.decisions: deque[Decision] = deque()
        self._rules, self._census = rules, Census()
        self._quorum = Quorum(rules, self._census)
        self._clock, self._last_tick = 0.0, float("inf")
        self._rounds = 0
        self._round: _Round | None = None
        # Why one worker could not dial another, since the last answer.
        self._cuts: dict[tuple[int, int], str] = {}
        # The version and settings of the present epoch.
        self._terms: Message | None = None
        self._verdict: str | None = None

    def tick(self, now: float) -> None:
        self._clock += min(max(now - self._last_tick, 0.0), LONGEST_TICK_SECONDS)
        self._last_tick = now
        self._decide()

    def expect(self, worker: int, host: str) -> None:
        if worker not in self._census.workers and worker not in self._census.gone:
            self._census.workers[worker] = Worker(worker, host)

    def dismiss(self, worker: int) -> None:
        if known := self._census.workers.get(worker):
            known.is_dismissed = True
            self._decide()

    def exited(self, worker: int, succeeded: bool) -> None:
        self._note_departure(worker)
        if (departure := self._census.departures.pop(worker, None)) and succeeded:
            self._quorum.has_finished |= departure.was_member
        self._decide()

    def hung_up(self, worker: int) -> None:
        self._note_departure(worker)
        self._decide()

    def refusal(self, worker: int) -> str | None:
        """Why a hello in that name is refused."""
        if not (known := self._census.workers.get(worker)):
            return self._census.gone.get(worker, "adaptrun did not start it")
        if known.heard_at is not None:
            return "another process has joined in its name, such as its parent"
        return self._verdict

    def hello(self, worker: int, failure_timeout: float) -> None:
        """Only if there is no `refusal`."""
        census, greeter = self._census, self._census.workers[worker]
        greeter.heard_at, greeter.failure_timeout = self._clock, failure_timeout
        coming = [one for one in census.outsiders() if one is greeter or not one.is_dismissed]
        seated = census.seated_after(census.staying() or census.members, coming)
        rank = (seated if greeter in seated else [greeter]).index(greeter)
        hosts = [one.host for one in seated[: max(self._rules.max_size or len(seated), rank + 1)]]
        self._tell(greeter, "welcome", is_late=self._quorum.epochs > 0, rank=rank, hosts=hosts)

    def heard(self, worker: int) -> None:
        if known := self._census.workers.get(worker):
            known.heard_at = self._clock

    def hear(self, worker: int, message: Message) -> None:
        """An arrive, a dialled or a leave."""
        if not (sender := self._census.workers.get(worker)):
            return
        sender.heard_at = self._clock
        is_wiring = self._round is not None and sender in self._round.workers
        if message["kind"] == "leave":
            sender.arrival, sender.has_left = None, True
            self._census.leavers.add(worker)
        elif message["kind"] == "arrive" and not is_wiring:
            sender.arrival, sender.has_left = message, not message["is_recovering"]
        elif message["kind"] == "dialled" and is_wiring and message["round"] == self._rounds:
            assert self._round
            self._round.dialled.add(worker)
            self._cuts |= {(worker, peer): message["cause"] for peer in message["unreachable"]}
        self._decide()

    def waiting_workers(self) -> list[int]:
        """Those that need to hear that the launcher is still there."""
        waiting = [worker for worker in self._census.workers.values() if worker.arrival]
        return [worker.id for worker in waiting + (self._round.workers if self._round else [])]

    def _decide(self) -> None:
        if self._verdict is not None:
            return
        self._drop_silent()
        self._vet_outsiders()
        if reason := self._quorum.hopeless(self._clock):
            self._give_up(reason)
        elif self._round is not None:
            self._watch_wiring(self._round)
        elif self._meeting_is_open():
            self._hold_meeting()
        else:
            self._quorum.stop_waiting()
        if self._verdict is None and self._round is None and not self._meeting_is_open():
            self._announce_change()

    def _meeting_is_open(self) -> bool:
        members = self._census.members
        return any(one.arrival for one in members or self._census.workers.values())

    def _drop_silent(self) -> None:
        silent = [one for one in self._census.workers.values() if one.is_silent(self._clock)]
        if not silent:
            return
        # While an epoch runs, the members' engines are the judges. The path from the launcher to
        # a member may be all that is broken.
        members = set(self._census.members)
        is_undisturbed = self._round is None and not self._meeting_is_open()
        spared = members if is_undisturbed and not members.issubset(silent) else set()
        for worker in silent:
            if worker not in spared:
                self._drop(worker, f"it was silent for {worker.failure_timeout:g} s")

    def _vet_outsiders(self) -> None:
        for worker in self._census.outsiders():
            if not worker.arrival:
                if reason := self._quorum.overdue(worker, self._clock):
                    self._drop(worker, reason)
            elif worker.is_dismissed or self._quorum.has_finished:
                self._release(worker)
            elif self._terms and (misfit := disputes.misfit(worker, self._terms)):
                self._drop(worker, misfit)

    def _ready(self, beside: list[Worker]) -> list[Worker]:
        """The newcomers that there is room for."""
        ready = [one for one in self._census.outsiders() if one.arrival]
        if self._quorum.epochs:  # One that seems to have frozen would hold up the wiring.
            ready = [one for one in ready if not one.is_silent(self._clock, share=0.5)]
        if self._rules.max_size is None:
            return ready
        return ready[: max(self._rules.max_size - sum(not one.is_dismissed for one in beside), 0)]

    def _announce_change(self) -> None:
        staying, members = self._census.staying(), self._census.members
        change = REMOVALS if 0 < len(staying) < len(members) else NO_CHANGE
        change = ADDITIONS if self._ready(staying) else change
        for member in members:
            if member.change != change:
                member.change = change
                self._tell(member, "change", change=change)

    def _hold_meeting(self) -> None:
        census, quorum = self._census, self._quorum
        is_recovery = any(one.arrival and one.arrival["is_recovering"] for one in census.members)
        due = [one for one in census.members if not (is_recovery and one.has_left)]
        if missing := [one for one in due if not one.arrival] or quorum.awaited(self._clock):
            return self._say(quorum.await_workers(missing, self._clock))
        for worker, reason in disputes.cut_off(due, self._cuts).items():
            self._drop(worker, reason)
        group = [one for one in due if one.id in census.workers]
        group = self._without_dismissed(sorted(group, key=lambda one: not one.request["has_state"]))
        if not is_recovery:
            group = census.seated_after(group, self._ready(group))
        if shortage := quorum.shortage(group, self._clock):
            return (self._give_up if shortage.is_final else self._say)(shortage.reason)
        # Newcomers have been compared with the job, but its members may have changed since.
        if difference := disputes.difference([one for one in group if one in due] or group):
            return self._give_up(difference)
        return self._answer(group, is_recovery)

    def _without_dismissed(self, group: list[Worker]) -> list[Worker]:
        """The oldest stays if it must hand over the state."""
        has_heir = any(one.request["has_state"] and not one.is_dismissed for one in group)
        is_needed = bool(self._quorum.epochs) and not has_heir and not self._quorum.has_finished
        for worker in group[is_needed:]:
            if worker.is_dismissed:
                self._release(worker)
        return [one for one in group if one.id in self._census.workers]

    def _answer(self, group: list[Worker], is_recovery: bool) -> None:
        self._rounds += 1
        self._round, self._cuts = _Round(self._rounds, group, group[0].request["terms"]), {}
        self._quorum.stop_waiting()
        if not is_recovery:
            self._census.members = list(group)
        ids, reports = [one.id for one in group], [one.request["report"] for one in group]
        self._census.leavers.difference_update(ids)
        left = sorted(self._census.leavers)
        for worker in group:
            worker.arrival, worker.has_left = None, False
            self._tell(
                worker, "answer", round=self._rounds, workers=ids, reports=reports, leavers=left
            )

    def _watch_wiring(self, current: _Round) -> None:
        if len(current.dialled) < len(current.workers):
            return None
        if self._cuts:
            return self._interrupt()
        epoch, ids = self._quorum.epochs, [one.id for one in current.workers]
        self._round, self._terms = None, current.terms
        self._quorum.epochs += 1
        self.decisions.append(lambda events: events.formed(epoch, ids))
        for worker in current.workers:
            worker.change = NO_CHANGE
            self._tell(worker, "go", epoch=epoch)
        return None

    def _interrupt(self) -> None:
        assert self._round
        for worker in self._round.workers:
            if worker.id in self._census.workers:
                self._tell(worker, "again")
        self._round = None

    def _note_departure(self, worker: int) -> None:
        if known := self._census.workers.get(worker):
            was_member = known in self._census.members
            had_left = known.has_left and not known.arrival
            self._census.departures[worker] = Departure(self._clock, was_member, had_left)
            self._remove(known, "it has ended or has hung up before")

    def _drop(self, worker: Worker, reason: str) -> None:
        self._remove(worker, reason)
        self.decisions.append(lambda events: events.dropped(worker.id, reason))

    def _release(self, worker: Worker) -> None:
        self._remove(worker, "it was dismissed", "dismissed")

    def _remove(self, worker: Worker, reason: str, kind: str = "excluded") -> None:
        self._census.remove(worker, reason)
        self.decisions.append(Tell(worker.id, {"kind": kind, "reason": reason}, is_last=True))
        if self._round is not None and worker in self._round.workers:
            self._interrupt()

    def _give_up(self, reason: str) -> None:
        self._verdict, self._round = f"the job is over: {reason.rstrip('.')}", None
        self.decisions.append(lambda events: events.gave_up(reason))
        for worker in list(self._census.workers.values()):
            self._remove(worker, self._verdict)

    def _say(self, news: str) -> None:
        if news:
            self.decisions.append(lambda events: events.waiting(news))

    def _tell(self, worker: Worker, kind: str, **fields: object) -> None:
        self.decisions.append(Tell(worker.id, {"kind": kind, **fields}))
