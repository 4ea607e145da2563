"""Model workers round a real arbiter, in virtual time. Time passes only when nothing else can."""

import random
from collections import deque

from adaptrain._membership.arbiter import Arbiter, Tell
from adaptrain._membership.rules import Rules

TIMEOUT = 1.0
TICK = 0.0625
LAUNCHER = -1


def rules(**changes):
    usual = {
        "mode": "elastic",
        "first_size": 4,
        "min_size": 1,
        "max_size": None,
        "failure_timeout": TIMEOUT,
        "start_timeout": 5.0,
        "elastic_timeout": 8.0,
        "reset_limit": None,
    }
    return Rules(**usual | changes)


class ModelWorker:
    def __init__(self, job, number):
        self.job, self.id = job, number
        self.up, self.down = deque(), deque()
        # "starting", "meeting", "wiring", "running", or one of the ends: "dead" and "out".
        self.phase = "starting"
        self.is_frozen = self.is_busy = self.has_state = False
        self.settings = {"FUSION": "64"}
        self.answers = []
        self.meetings = self.change = 0
        self.epoch = self.farewell = None
        self.group, self.dials, self.unreachable, self.silence = [], {}, [], {}
        self.launcher_silence = 0.0

    @property
    def is_alive(self):
        return self.phase not in ("dead", "out")

    @property
    def can_act(self):
        """A busy worker holds the GIL: its lifeline beats, and its kernel answers."""
        return self.is_alive and not self.is_frozen and not self.is_busy

    def arrive(self):
        self.meetings += 1
        self.phase, self.launcher_silence = "meeting", 0.0
        silent = [peer for peer, seconds in self.silence.items() if seconds >= TIMEOUT / 2]
        self.silence = {}
        request = {
            "terms": {"shared": self.settings, "stand_ins": {}},
            "silent": silent,
            "has_state": self.has_state,
            "is_recovering": self.job.rules.mode == "carry-on" and self.epoch is not None,
            "report": {"doors": self.meetings},
        }
        self.up.append({"kind": "arrive", **request})

    def receive(self):
        message = self.down.popleft()
        kind, self.launcher_silence = message["kind"], 0.0
        if kind == "answer":
            assert self.phase == "meeting"
            self.phase, self.group, self.unreachable = "wiring", message["workers"], []
            self.answers.append(message)
            self.dials = dict.fromkeys(self.group[: self.group.index(self.id)], 0.0)
            self._report_if_dialled()
        elif kind == "again":
            assert self.phase == "wiring"
            self.arrive()
        elif kind == "go":
            assert self.phase == "wiring"
            self.phase, self.epoch, self.change = "running", message["epoch"], 0
            self.has_state |= self.epoch == 0
            self.silence = {peer: 0.0 for peer in self.group if peer != self.id}
        elif kind == "change":
            self.change = message["change"]
        elif kind == "welcome":
            self.welcome = message
        else:
            self.end("out", message)

    def end(self, phase, farewell=None):
        self.phase, self.farewell = phase, farewell
        self.up.extend(["hung up", "exited"])

    def steps(self):
        """What it could do now."""
        if not self.can_act:
            return
        if self.down and self.job.reaches(self.id, LAUNCHER):
            yield self.receive
        if self.phase == "wiring":
            for peer, waited in self.dials.items():
                if (works := self._dial_works(self.job.workers[peer], waited)) is not None:
                    yield lambda peer=peer, works=works: self._end_dial(peer, works)
        if self.phase == "running":
            if any(map(self._finds_lost, self.silence)):
                yield self.arrive
            elif self.job.commits and self._is_in_step():
                if not self.has_state:
                    yield lambda: setattr(self, "has_state", True)
                elif self.change and all(self.job.workers[one].has_state for one in self.group):
                    yield self.arrive

    def pass_time(self):
        if not self.is_alive or self.is_frozen:
            return
        if self.phase == "running":
            for peer in self.silence:
                is_heard = self.job.reaches(self.id, peer) and self._has_engine(peer)
                self.silence[peer] = 0.0 if is_heard else self.silence[peer] + TICK
        elif self.phase != "starting":
            for peer in self.dials:
                self.dials[peer] += 0 if self.job.reaches(self.id, peer) else TICK
            self.launcher_silence += 0 if self.job.reaches(self.id, LAUNCHER) else TICK
            if self.launcher_silence >= TIMEOUT:
                self.end("out")

    def _has_engine(self, peer):
        other = self.job.workers[peer]
        return other.phase == "running" and other.epoch == self.epoch and not other.is_frozen

    def _is_in_step(self):
        return all(self.job.reaches(self.id, one) and self._has_engine(one) for one in self.group)

    def _finds_lost(self, peer):
        other = self.job.workers[peer]
        has_closed = not other.is_alive or not self._has_doors(other)
        return self.silence[peer] >= TIMEOUT or (has_closed and self.job.reaches(self.id, peer))

    def _has_doors(self, other):
        """Whether its sockets are still those of this worker's latest answer."""
        return other.meetings == self.answers[-1]["reports"][self.group.index(other.id)]["doors"]

    def _dial_works(self, other, waited):
        if not self.job.reaches(self.id, other.id):
            return False if waited >= TIMEOUT else None
        if not other.is_alive or not self._has_doors(other):
            return False
        return True if other.can_act else None

    def _end_dial(self, peer, works):
        del self.dials[peer]
        self.unreachable += [] if works else [peer]
        self._report_if_dialled()

    def _report_if_dialled(self):
        if not self.dials:
            outcome = {"round": self.answers[-1]["round"], "unreachable": self.unreachable}
            self.up.append({"kind": "dialled", "cause": "timed out", **outcome})


class ModelJob:
    """It is also the launcher, and keeps the events."""

    def __init__(self, seed=0, hosts="abcd", **changes):
        self.rules = rules(first_size=len(hosts), **changes)
        self.arbiter, self.random = Arbiter(self.rules), random.Random(seed)
        self.workers, self.cuts = {}, set()
        self.now, self.boundaries, self.faults = 0.0, 0, {}
        self.commits = True
        self.epochs, self.drops, self.news, self.verdict, self.formed_at = [], {}, [], None, 0.0
        self.arbiter.tick(self.now)
        for host in hosts:
            self.expect(host)

    def dropped(self, worker, reason):
        self.drops[worker] = reason

    def formed(self, epoch, workers):
        assert epoch == len(self.epochs)
        self.epochs.append(workers)
        self.formed_at = self.now

    def waiting(self, message):
        self.news.append(message)

    def gave_up(self, reason):
        assert self.verdict is None
        self.verdict = reason

    def expect(self, host):
        worker = self.workers[len(self.workers)] = ModelWorker(self, len(self.workers))
        self.arbiter.expect(worker.id, host)
        return worker

    def greet(self, worker):
        assert self.arbiter.refusal(worker.id) is None
        self.arbiter.hello(worker.id, TIMEOUT)
        return worker

    def start(self, *numbers):
        for number in numbers or list(self.workers):
            self.greet(self.workers[number]).arrive()
        return self

    def cut(self, side, other_side):
        self.cuts |= {frozenset((one, other)) for one in side for other in other_side}

    def reaches(self, one, other):
        return frozenset((one, other)) not in self.cuts

    def run(self, seconds=0.0):
        end = self.now + seconds
        self._settle()
        while self.now < end:
            self.now += TICK
            for worker in self.workers.values():
                worker.pass_time()
                beats = worker.is_alive and not worker.is_frozen and hasattr(worker, "welcome")
                if beats and self.reaches(worker.id, LAUNCHER):
                    self.arbiter.heard(worker.id)
            self.arbiter.tick(self.now)
            self._settle()
        return self

    def running(self):
        return [one.id for one in self.workers.values() if one.phase == "running"]

    def _settle(self):
        while True:
            self._carry_out_decisions()
            steps = [step for worker in self.workers.values() for step in worker.steps()]
            for worker in self.workers.values():
                if worker.up and self.reaches(worker.id, LAUNCHER):
                    steps.append(lambda worker=worker: self._deliver(worker))
            if not steps:
                return
            self.random.choice(steps)()
            self.boundaries += 1
            assert self.boundaries < 5000, "they talk for ever"
            if fault := self.faults.pop(self.boundaries, None):
                fault()

    def _deliver(self, worker):
        message = worker.up.popleft()
        if message == "hung up":
            self.arbiter.hung_up(worker.id)
        elif message == "exited":
            was_dismissed = worker.farewell is not None and worker.farewell["kind"] == "dismissed"
            self.arbiter.exited(worker.id, was_dismissed)
        else:
            self.arbiter.hear(worker.id, message)

    def _carry_out_decisions(self):
        while self.arbiter.decisions:
            decision = self.arbiter.decisions.popleft()
            if isinstance(decision, Tell):
                self.workers[decision.worker].down.append(decision.message)
            else:
                decision(self)
