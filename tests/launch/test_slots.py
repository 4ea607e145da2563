"""Where an elastic job's workers go, on a clock that the test turns."""

import functools
import itertools
import math
import pickle

from adaptrain.launch._hosts import parse_discovered_hosts
from adaptrain.launch._job.slots import Slots


class Cluster:
    def __init__(self, hosts, most, cooldown=None, jitter=0):
        self.slots = Slots(most, cooldown, functools.partial(float, jitter))
        self.now = 0
        self._ids = itertools.count()
        self.offer(hosts)

    def offer(self, hosts):
        self.slots.offer(parse_discovered_hosts(hosts.replace(" ", "\n").encode(), 1))

    def fill(self):
        started = {}

        def start(host):
            started[worker := next(self._ids)] = host
            return worker

        self.slots.fill(self.now, start)
        return started

    def fail(self, worker):
        return self.slots.vacate(worker, self.now, failed=True)

    def leave(self, worker):
        self.slots.vacate(worker, self.now, failed=False)


def test_hosts_are_filled_in_order_up_to_the_maximum():
    cluster = Cluster("a:2 b", most=4)
    assert cluster.fill() == {0: "a", 1: "a", 2: "b"}

    cluster.offer(f"c:{10**12} a:2 b")

    assert cluster.fill() == {3: "c"}
    assert cluster.fill() == {}
    assert cluster.slots.dismiss([0, 1, 2]) == []


def test_without_a_cooldown_a_failed_slot_is_never_used_again_but_its_neighbours_are():
    cluster = Cluster("a:3", most=2)
    cluster.fill()

    assert cluster.fail(0) == math.inf
    assert cluster.fill() == {2: "a"}
    cluster.fail(2)
    cluster.now = 1e9

    assert cluster.fill() == {}
    assert cluster.slots.dismiss([1]) == []


def cooldowns(cluster, run_lengths):
    found = []
    for seconds in run_lengths:
        (worker,) = cluster.fill()
        cluster.now += seconds
        found.append(cluster.fail(worker))
        end = cluster.now + found[-1]
        cluster.now = end - 0.01
        assert cluster.fill() == {}
        cluster.now = end
    return found


def test_the_cooldown_doubles_up_to_its_maximum_and_is_forgiven_after_a_long_run():
    cluster = Cluster("a", most=1, cooldown=(10, 100))

    assert cooldowns(cluster, [1, 1, 1, 1, 1, 99, 100, 1]) == [10, 20, 40, 80, 100, 100, 10, 20]


def test_jitter_stays_in_the_range_and_does_not_add_up():
    cluster = Cluster("a", most=1, cooldown=(8, 35), jitter=1)

    assert cooldowns(cluster, [1] * 4) == [10, 20, 35, 35]


def test_a_cooldown_from_zero_still_grows():
    assert cooldowns(Cluster("a", most=1, cooldown=(0, 3)), [1, 1, 1, 1, 60]) == [0, 1, 2, 3, 0]


def test_a_slot_that_has_never_failed_is_preferred():
    cluster = Cluster("a b", most=1, cooldown=(0, 0))
    cluster.fill()
    cluster.fail(0)

    assert cluster.fill() == {1: "b"}


def test_a_host_that_leaves_and_comes_back_starts_afresh():
    cluster = Cluster("a b", most=2)
    cluster.fill()
    cluster.fail(1)

    cluster.offer("a")
    cluster.offer("a b")

    assert cluster.fill() == {2: "b"}


def test_a_host_that_shrinks_loses_its_failed_slots_first_and_then_its_youngest_workers():
    cluster = Cluster("a:4", most=4)
    cluster.fill()
    cluster.fail(0)

    cluster.offer("a:3")
    assert (cluster.fill(), cluster.slots.dismiss([1, 2, 3])) == ({}, [])

    cluster.offer("a:1")
    assert cluster.slots.dismiss([1, 2, 3]) == [2, 3]
    assert cluster.slots.dismiss([1, 2, 3]) == []


def test_a_slot_that_comes_back_is_free_only_once_its_worker_has_left():
    cluster = Cluster("a b", most=2)
    cluster.fill()
    cluster.offer("a")
    assert cluster.slots.dismiss([0, 1]) == [1]

    cluster.offer("a b")
    assert cluster.fill() == {}

    cluster.leave(1)
    assert cluster.fill() == {2: "b"}


def test_the_last_holders_of_the_state_stay_until_a_newcomer_has_it():
    cluster = Cluster("a:3", most=3)
    cluster.fill()

    cluster.offer("")
    assert (cluster.fill(), cluster.slots.dismiss([0, 1, 2])) == ({}, [])

    cluster.offer("b:3")
    assert cluster.fill() == {3: "b", 4: "b", 5: "b"}
    assert cluster.slots.dismiss([0, 1, 2]) == [1, 2]
    assert cluster.slots.dismiss([0]) == []
    assert cluster.slots.dismiss([0, 3, 4]) == [0]


def test_the_maximum_holds_when_the_host_of_a_kept_worker_comes_back():
    cluster = Cluster("a", most=1)
    cluster.fill()
    cluster.offer("b")
    assert (cluster.fill(), cluster.slots.dismiss([0])) == ({1: "b"}, [])

    cluster.offer("a b")

    assert (cluster.fill(), cluster.slots.dismiss([0])) == ({}, [1])


def test_nothing_is_remembered_of_hosts_and_workers_that_have_gone():
    cluster = Cluster("", most=2, cooldown=(1, 9))
    empty = len(pickle.dumps(cluster.slots))

    for number in range(300):
        cluster.offer(f"host{number}:2")
        failed, dismissed = cluster.fill()
        cluster.fail(failed)
        cluster.offer("")
        cluster.leave(dismissed)

    assert len(pickle.dumps(cluster.slots)) == empty
