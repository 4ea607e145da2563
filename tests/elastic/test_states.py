"""States within one process, and what ranks conclude from each other's reports."""

import dataclasses
import threading

import numpy as np
import pytest

import adaptrain as hvd
from adaptrain._elastic.census import MAX_TRIES, Call, Report, judge
from adaptrain.elastic import ObjectState, State


def test_values_that_are_changed_in_place_roll_back_every_time():
    state = ObjectState(losses=[1], weights=np.zeros(2), step=0)
    state.losses.append(2)
    state.restore()
    assert state.losses == [1]

    state.losses.append(3)
    state.commit()
    for _ in range(2):
        state.losses.append(4)
        state.weights += 1
        state.step += 1
        state.restore()
        assert (state.losses, state.weights.tolist(), state.step) == ([1, 3], [0, 0], 0)


def test_values_that_share_an_object_still_do_after_a_restore():
    shared = []
    state = ObjectState(first=shared, second={"list": shared})
    state.restore()

    assert state.first is state.second["list"] is not shared


def test_a_value_that_cannot_be_copied_is_named_and_the_commit_is_kept():
    state = ObjectState(step=1, guard=None)
    state.step, state.guard = 2, threading.Lock()
    with pytest.raises(TypeError, match="'guard' cannot be copied"):
        state.commit()
    state.restore()

    assert (state.step, state.guard) == (1, None)


class Pair(ObjectState):
    """Made as programs make them for Horovod, with one more value that it syncs by itself."""

    def __init__(self, send):
        self.extra = self.saved_extra = "own"
        super().__init__(send, lambda: 1, step=0)

    def save(self):
        super().save()
        self.saved_extra = self.extra

    def restore(self):
        super().restore()
        self.extra = self.saved_extra

    def sync(self):
        super().sync()
        self.extra = self._bcast_object(self.extra)


def sending(*answers):
    remaining = list(answers)

    def send(value):
        if not remaining:
            raise hvd.HorovodInternalError("Rank 0 is gone.")
        return remaining.pop(0)

    return send


def test_a_sync_becomes_the_commit():
    state = Pair(sending({"step": 7}, "root's"))
    state.sync()
    state.step, state.extra = 8, "changed"
    state.restore()

    assert (state.step, state.extra) == (7, "root's")


def test_a_sync_that_fails_half_way_leaves_the_commit_alone():
    state = Pair(sending({"step": 7}))
    with pytest.raises(hvd.HorovodInternalError):
        state.sync()
    assert state.step == 7
    state.restore()

    assert (state.step, state.extra) == (0, "own")


def test_reset_comes_before_the_callbacks_which_keep_their_order():
    calls = []

    class Custom(State):
        def reset(self):
            calls.append("reset")

    state = Custom(bcast_object=hvd.broadcast_object, get_rank=hvd.rank)
    state.register_reset_callbacks([lambda: calls.append(1)])
    state.register_reset_callbacks([lambda: calls.append(2)])
    state.on_reset()

    assert calls == ["reset", 1, 2]
    with pytest.raises(NotImplementedError, match=r"Custom must define save\(\)"):
        state.commit()


def test_misuse_is_named():
    class Forgetful(State):
        def __init__(self):
            pass

    train = hvd.elastic.run(lambda state: None)
    with pytest.raises(ValueError, match="value named 'commit'"):
        ObjectState(commit=3)
    with pytest.raises(TypeError, match="must be a list of functions"):
        ObjectState().register_reset_callbacks(print)
    with pytest.raises(TypeError, match="holds 3"):
        ObjectState().register_reset_callbacks([3])
    with pytest.raises(TypeError, match="decorates a function"):
        hvd.elastic.run(ObjectState())
    with pytest.raises(TypeError, match=r"is a dict, but elastic\.run needs a state"):
        train({})
    with pytest.raises(TypeError, match=r"must call super\(\)"):
        train(Forgetful())
    with pytest.raises(ValueError, match=r"Call init\(\) first"):
        train(ObjectState())


def verdict_on(*changes):
    """Each rank's report is that of one whose commit has shown it a removal, but for `changes`."""
    calm = Report("", Call(0, "train"), True, False, True, "", 0, ("0", "1"))
    return judge(
        {
            rank: dataclasses.replace(calm, process=str(rank), **change)
            for rank, change in enumerate(changes)
        }
    )


def test_syncing_is_skipped_only_if_no_rank_needs_it():
    assert not verdict_on({}, {}).needs_sync
    assert verdict_on({}, {"needs_sync": True}).needs_sync


def test_the_source_is_a_rank_that_has_the_state():
    fresh = {"has_state": False}

    assert verdict_on({}, fresh).source == 0
    assert verdict_on(fresh, fresh).source is None


def test_failures_are_final_only_with_the_same_ranks_and_no_commit_on_any():
    stuck = {"failure": "Shapes differ.", "futile_tries": MAX_TRIES}

    assert verdict_on(stuck, stuck).is_hopeless
    assert not verdict_on(stuck, stuck | {"futile_tries": 0}).is_hopeless
    assert not verdict_on(stuck).is_hopeless


def test_a_rank_passes_over_an_earlier_call_unless_it_looks_the_same():
    assert verdict_on({"call": Call(1, "tune")}, {}).behind == (1,)
    assert verdict_on({"call": Call(1, "train")}, {}).behind == ()
    assert verdict_on({"call": Call(0, "train for rank 0")}, {}).behind == ()
