"""Faults at every message boundary of a start, a recovery and a newcomer's arrival."""

import itertools
import os

import pytest

from support.model_job import LAUNCHER, TIMEOUT, ModelJob

SEEDS = int(os.environ.get("MEMBERSHIP_SEEDS", "1"))
# The most virtual time that each may cost. A cut that only one end has noticed is tried again.
COSTS = {"kill": 0, "freeze": 1.2, "isolate": 1.2, "split": 2.2, "cut": 2.2}


class Trial:
    def __init__(self, seed, mode):
        self.job = ModelJob(seed, "abcde", mode=mode)
        self.victims, self.deadline = set(), 0.0

    def inject(self, kind):
        job = self.job
        healthy = [one for one in job.workers if one not in self.victims]
        side = job.random.sample(healthy, job.random.randint(1, 2) if len(healthy) > 2 else 1)
        others = [one for one in job.workers if one not in side]
        self.deadline = max(self.deadline, job.now) + COSTS[kind] * TIMEOUT
        if kind == "kill" and job.workers[side[0]].is_alive:
            job.workers[side[0]].end("dead")
        elif kind == "freeze":
            job.workers[side[0]].is_frozen = True
        elif kind == "isolate":
            job.cut(side, [*others, LAUNCHER])
        elif kind == "split":
            job.cut(side, others)
        elif kind == "cut":
            job.cut(side[:1], [job.random.choice(others)])
        self.victims |= set({"kill": side[:1], "freeze": side[:1], "isolate": side}.get(kind, ()))

    def inject_later(self, kind, boundaries):
        self.job.faults[self.job.boundaries + boundaries] = lambda: self.inject(kind)

    def run_until_quiet(self):
        job = self.job.run()
        while job.now < self.deadline:
            job.run(self.deadline - job.now)

    def check(self):
        job = self.job
        epochs, group = list(job.epochs), job.epochs[-1] if job.epochs else []
        # Whoever was frozen or cut off comes back, and must change nothing.
        cuts, job.cuts = job.cuts, {cut for cut in job.cuts if cut.issubset(group)}
        for worker in job.workers.values():
            worker.is_frozen &= worker.id in group
        job.run(1.25 * TIMEOUT)
        assert job.epochs == epochs
        if job.verdict:
            holders = {one.id for one in job.workers.values() if one.has_state} or {*job.workers}
            assert not job.running()
            assert all(one in self.victims or one in job.drops for one in holders), job.verdict
        else:
            self.check_survivors(group)
        for worker in job.workers.keys() - self.victims - set(group):
            assert job.verdict or any(worker in cut and LAUNCHER not in cut for cut in cuts)

    def check_survivors(self, group):
        job = self.job
        assert sorted(group) == job.running()
        assert self.victims.isdisjoint(group)
        assert all(job.reaches(*pair) for pair in itertools.combinations(group, 2))
        assert {job.workers[one].epoch for one in group} == {len(job.epochs) - 1}
        longest = job.workers[group[0]].answers
        for one in group:
            answers = job.workers[one].answers
            assert answers == longest[-len(answers) :]
            assert job.workers[one].has_state
        assert all(job.arbiter.refusal(one) for one in job.workers)


def upsets(trial, occasion):
    job = trial.job.start()
    if occasion == "start":
        return
    job.run(0.25)
    if occasion == "newcomer":
        job.greet(job.expect("a")).arrive()
    else:
        trial.inject(occasion)


CASES = [
    *itertools.product(["elastic", "carry-on"], ["start", "kill"]),
    ("elastic", "newcomer"),
    ("elastic", "freeze"),
    ("carry-on", "split"),
    ("carry-on", "isolate"),
]


@pytest.mark.parametrize(("mode", "occasion"), CASES)
def test_one_group_goes_on_in_time_and_has_had_the_same_answers(mode, occasion):
    struck = 0
    for seed, kind in itertools.product(range(SEEDS), COSTS):
        for boundary in itertools.count(1):
            trial = Trial(f"{seed} {kind} {boundary}", mode)
            upsets(trial, occasion)
            planned = trial.job.boundaries + boundary
            trial.inject_later(kind, boundary)
            if boundary % 3 == 0:
                another = trial.job.random.choice(list(COSTS))
                trial.inject_later(another, boundary + trial.job.random.randint(1, 20))
            trial.run_until_quiet()
            if planned in trial.job.faults:
                break
            trial.job.faults.clear()
            trial.check()
            struck += 1
    assert struck > 15 * len(COSTS)
