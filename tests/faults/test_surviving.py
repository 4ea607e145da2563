"""Elastic and carry-on jobs across hosts outlive real signals and cut links."""

import contextlib
import re

import pytest

from adaptrain.launch._bench.cases import Event, Mode
from adaptrain.launch._testbed import set_paths_between

both_modes = pytest.mark.parametrize("mode", [Mode.ELASTIC, Mode.CARRY_ON], ids=lambda m: m.value)


def finish(job, mode, survivors):
    """Survivors end well, with the same bits at every step and each own gradient counted once."""
    job.run_to(job.steps, survivors)
    assert job.await_exit() == 0
    assert job.journal.disagreement() is None
    seats = survivors if mode is Mode.ELASTIC else job.hosts
    for host in survivors:
        seat = f"rank {seats.index(host)} of {len(seats)}"
        assert job.ending(host) == f"{seat}, {job.steps} gradients"
    assert len(job.journal.workers) == len(job.hosts)


@contextlib.contextmanager
def waking_up(job, worker):
    """Within this the worker is dropped and comes back. It must then exit without another step."""
    last = worker.steps[-1]
    # Its supervisor would otherwise kill it, on the launcher's order.
    supervisor = worker.process.parent()
    supervisor.suspend()
    yield worker
    job.wait_until(lambda: worker.has_ended, "the dropped rank's exit")
    supervisor.resume()
    assert worker.steps[-1] is last
    assert f"Worker {last.host - 1} has no part in the job" in job.ending(last.host)


@both_modes
def test_the_first_rank_is_killed_the_next_frozen_and_the_next_cut_off(start_job, mode):
    job = start_job(mode, [1, 2, 3, 4, 5])
    killed = job.run_to(3, [1, 2, 3, 4, 5])[1]
    job.strike_in_next_step(killed, Event.KILL)

    with waking_up(job, job.run_to(6, [2, 3, 4, 5])[2]) as frozen:
        assert killed.has_ended
        job.strike_in_next_step(frozen, Event.FREEZE)
        job.run_to(9, [3, 4, 5])
        job.journal.allow(12)
        frozen.process.resume()

    with waking_up(job, job.run_to(12, [3, 4, 5])[3]) as cut:
        job.strike_in_next_step(cut, Event.CUT)
        job.run_to(15, [4, 5])
        job.set_link(3, True)
        job.journal.allow(18)

    finish(job, mode, [4, 5])
    for host in (1, 2, 3):
        assert re.search(rf"adaptrun: lost rank .* on host{host}:", job.output)


def test_in_a_partition_only_the_launchers_side_goes_on(start_job):
    job = start_job(Mode.ELASTIC, [1, 2, 3, 4])
    workers = job.run_to(3, [1, 2, 3, 4])

    set_paths_between([1, 2], [0, 3, 4], False, entrance=job.cluster.entrance)

    job.run_to(10, [3, 4])
    job.wait_until(lambda: workers[1].has_ended and workers[2].has_ended, "the other side's end")
    assert [workers[host].steps[-1].number for host in (1, 2)] == [3, 3]
    finish(job, Mode.ELASTIC, [3, 4])


@both_modes
def test_of_two_sides_that_both_reach_the_launcher_exactly_one_goes_on(start_job, mode):
    job = start_job(mode, [1, 2, 3, 4])
    workers = job.run_to(3, [1, 2, 3, 4])
    sides = [[1, 3], [2, 4]]

    set_paths_between(*sides, False, entrance=job.cluster.entrance)

    job.journal.allow(10)
    job.wait_until(lambda: sum(one.has_ended for one in workers.values()) >= 2, "one side's end")
    ended = [host for host in job.hosts if workers[host].has_ended]
    assert ended in sides
    assert [workers[host].steps[-1].number for host in ended] == [3, 3]
    sides.remove(ended)
    finish(job, mode, *sides)
