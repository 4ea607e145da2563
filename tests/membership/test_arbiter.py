"""The arbiter's rules, one at a time."""

import itertools
import random

import pytest

from adaptrain._membership.groups import largest_group
from support.model_job import LAUNCHER, TIMEOUT, ModelJob


def running(hosts="abcd", **rules):
    return ModelJob(0, hosts, **rules).start().run()


def newcomer(job, host="e"):
    worker = job.greet(job.expect(host))
    worker.arrive()
    return worker


def test_the_first_epoch_waits_for_all_that_were_started_but_not_for_ever():
    job = ModelJob(min_size=2).start(0, 1)
    job.arbiter.exited(3, False)
    job.expect("d")

    assert job.run(4.5).epochs == []
    assert job.run(1).epochs == [[0, 1]]
    assert job.drops.keys() == {2}
    assert "did not call init() in 5 s" in job.drops[2]


def test_a_command_that_never_calls_init_may_end():
    job = ModelJob(mode="carry-on", min_size=4)
    for worker in job.workers:
        job.arbiter.exited(worker, True)

    assert job.run(2).verdict is None


def test_a_kill_costs_no_time_and_is_no_drop():
    job = running()
    job.workers[0].end("dead")

    assert job.run().epochs == [[0, 1, 2, 3], [1, 2, 3]]
    assert job.drops == {}


def test_a_silent_lifeline_alone_does_not_disturb_an_epoch():
    job = running()
    job.cut([2], [LAUNCHER])

    assert job.run(5).drops == {}
    job.workers[0].end("dead")
    assert job.run().epochs[1:] == [[1, 3]]
    assert job.drops == {2: "it was silent for 1 s"}


def test_a_job_whose_members_are_all_silent_ends():
    job = running("ab")
    job.cut([0, 1], [LAUNCHER])

    assert "no worker that has the training state" in job.run(1.25).verdict


def test_a_suspended_launcher_blames_nobody():
    job = running()
    job.workers[3].is_busy = True
    job.workers[0].arrive()
    job.run()
    job.arbiter.tick(job.now + 3600)
    job.now += 3600

    assert job.run(2).drops == {}


@pytest.mark.parametrize("boundary", range(1, 30))
def test_a_worker_that_holds_the_gil_is_waited_for(boundary):
    job = running(mode="carry-on")
    job.faults[job.boundaries + boundary] = lambda: setattr(job.workers[1], "is_busy", True)
    job.workers[3].end("dead")
    job.run(3 * TIMEOUT).workers[1].is_busy = False
    job.faults.clear()

    assert job.run().running() == job.epochs[-1] == [0, 1, 2]


@pytest.mark.parametrize(
    ("side", "other_side", "kept"),
    [([0], [1, 2, 3], [1, 2, 3]), ([0, 3], [1, 2], [0, 3]), ([1], [2], [0, 1, 3])],
)
def test_the_larger_side_goes_on_or_else_the_older(side, other_side, kept):
    job = running()
    job.cut(side, other_side)

    assert job.run(TIMEOUT).epochs[1:] == [kept]
    assert job.drops.keys() == job.workers.keys() - set(kept)
    assert all("it is cut off from worker" in reason for reason in job.drops.values())


def test_newcomers_never_outvote_the_state():
    job = running("a")
    job.cut([0], [1, 2])
    newcomer(job), newcomer(job)

    assert job.run(3 * TIMEOUT).epochs[-1] == [0]
    assert job.drops[1] == "it is cut off from worker 0 on a (timed out)"


def test_the_group_is_the_best_of_all_subsets():
    chance = random.Random(0)
    for _ in range(100):
        workers = chance.sample(range(20), 7)
        cuts = chance.sample(list(itertools.combinations(workers, 2)), chance.randint(0, 12))
        # In the order of preference: the largest, and among those the oldest.
        subsets = (one for n in range(7, 0, -1) for one in itertools.combinations(workers, n))
        best = next(one for one in subsets if not any({*cut} <= {*one} for cut in cuts))

        assert largest_group(workers, workers, cuts) == list(best)


def test_hundreds_of_cuts_are_settled_too():
    pairs = [(one, one + 1) for one in range(0, 400, 2)]

    assert largest_group(range(400), range(400), pairs) == list(range(0, 400, 2))


def test_below_the_least_size_the_job_waits_for_a_replacement_but_not_for_ever():
    job = running(min_size=4)
    job.workers[1].end("dead")

    assert job.run(7).news == ["the job has 3 workers, but needs 4 (--min-np). Waiting up to 8 s"]
    newcomer(job, "b")
    assert job.run().epochs[1:] == [[0, 2, 3, 4]]
    job.workers[0].end("dead")
    assert job.run(7.5).verdict is None
    assert job.run(1).verdict.endswith("after waiting 8 s (--elastic-timeout)")
    assert "the job is over" in job.workers[2].farewell["reason"]


def test_a_job_that_carries_on_gives_up_below_its_floor_at_once():
    job = running(mode="carry-on", min_size=4)
    job.workers[1].end("dead")

    assert job.run().verdict == "the job has 3 workers, but needs 4 (--min-np)"


def test_a_recovery_does_not_wait_for_a_rank_that_has_shut_down():
    job = running(mode="carry-on", min_size=3)
    job.workers[0].up.append({"kind": "leave"})
    job.workers[0].is_busy = True
    job.workers[3].end("dead")

    assert job.run().epochs[1:] == [[1, 2]]
    job.arbiter.hung_up(0)
    assert job.run(3).verdict is None
    job.arbiter.exited(0, False)
    assert "the job has 2 workers" in job.run().verdict


def test_once_a_member_has_finished_the_rest_go_on_and_newcomers_do_not():
    job = running("ab", min_size=2, max_size=2)
    late = newcomer(job)
    job.workers[0].phase = "dead"
    job.arbiter.exited(0, True)

    assert job.run().epochs[1:] == [[1]]
    assert late.farewell["kind"] == "dismissed"


def test_a_job_is_not_given_up_while_its_members_may_have_finished():
    job = running("a", max_size=1)
    late = newcomer(job)
    job.run().workers[0].phase = "dead"
    job.arbiter.hung_up(0)
    job.run(3).arbiter.exited(0, True)

    assert (job.run().verdict, late.farewell["kind"]) == (None, "dismissed")


def test_the_job_never_goes_on_from_a_newcomers_blank_state():
    job = running("a")
    newcomer(job)
    job.commits = False
    job.run().workers[0].arrive()
    assert job.run().epochs[1:] == [[0, 1]]
    job.workers[0].end("dead")

    assert job.run().verdict == "no worker that has the training state is left"


def test_the_reset_limit():
    job = running(reset_limit=1)
    job.workers[0].end("dead")
    assert job.run().verdict is None
    job.workers[1].end("dead")

    assert job.run().verdict == "the job needs reset number 2, but --reset-limit allows 1"


def test_newcomers_come_last_with_their_hosts_together_and_as_far_as_there_is_room():
    job = running("ab", max_size=5)
    job.commits = False
    late = [job.expect(host) for host in "cbcd"]
    for worker in late:
        job.greet(worker).arrive()
    job.run().commits = True

    assert [worker.welcome["rank"] for worker in late] == [3, 2, 4, 5]
    assert job.workers[0].change == 2
    assert job.run(1).epochs[1:] == [[0, 1, 3, 2, 4]]
    job.workers[0].end("dead")
    assert job.run().epochs[2:] == [[1, 3, 2, 4, 5]]


def test_newcomers_that_are_slow_frozen_or_different_hold_nobody_up():
    job = running("ab")
    slow, frozen, different = (job.greet(job.expect("c")) for _ in range(3))
    job.run()
    frozen.is_frozen, different.settings = True, {"FUSION": "1"}
    different.arrive()
    job.run().workers[0].end("dead")

    assert job.run().epochs[1:] == [[1]]
    assert job.run(10).drops == {
        different.id: "FUSION is 1 there, but 64 in the job",
        frozen.id: "it was silent for 1 s",
    }
    slow.arrive()
    assert job.run().epochs[2:] == [[1, slow.id]]


def test_first_workers_that_differ_end_the_job():
    job = ModelJob()
    job.workers[2].settings = {"FUSION": "1"}

    assert "is 64 on ranks 0, 1 and 3; 1 on rank 2" in job.start().run().verdict


def test_a_dismissed_worker_leaves_at_a_commit_and_is_not_taken_for_finished():
    job = running("abc", min_size=2)
    job.commits = False
    job.arbiter.dismiss(0)

    assert (job.run(2).workers[1].change, len(job.epochs)) == (1, 1)
    job.commits = True
    assert job.run().epochs[1:] == [[1, 2]]
    assert job.workers[0].farewell["kind"] == "dismissed"
    job.workers[1].end("dead")
    assert job.run(1).running() == []


def test_the_last_holder_of_the_state_hands_it_over_before_it_leaves():
    job = running("ab", max_size=2)
    job.commits = False
    job.arbiter.dismiss(0)
    job.arbiter.dismiss(1)
    job.run().commits = True
    assert len(job.run(2).epochs) == 1
    newcomer(job)

    assert job.run().epochs[1:] == [[0, 2], [2]]
