"""`run` in jobs whose ranks do not change."""

import contextlib
import io

import numpy as np
import pytest

import adaptrain as hvd
from adaptrain._elastic import run
from adaptrain._errors import HostsUpdatedInterrupt
from support.jobs import Job


@pytest.fixture(scope="module")
def job():
    with Job("aab", "--gloo") as started:
        yield started


def test_each_call_starts_from_what_rank_0_has_then(job):
    def worker():
        @hvd.elastic.run
        def read(state, offset, *, factor):
            return (state.value + offset) * factor

        state = hvd.elastic.ObjectState(value=hvd.rank())
        first = read(state, 1, factor=2)
        state.value = 10 + hvd.rank()
        return first, read(state, 0, factor=1), read.__name__

    assert job(worker) == [(2, 10, "read")] * 3


@pytest.mark.parametrize(
    ("reasons", "values"),
    [
        ("skip skip skip", [100, 101, 102]),
        ("sync sync sync", [100, 100, 100]),
        ("fail fail fail", [10, 10, 10]),
        ("skip skip fail", [100, 100, 100]),
        ("fail skip skip", [10, 10, 10]),
    ],
)
def test_ranks_agree_on_syncing_whatever_their_reasons(job, reasons, values):
    def worker():
        resets = []

        @hvd.elastic.run
        def train(state):
            if resets:
                return state.value
            state.value = 10 + hvd.rank()
            state.commit()
            state.value += 90
            hvd.barrier()
            reason = reasons.split()[hvd.rank()]
            if reason == "fail":
                raise hvd.HorovodInternalError("On purpose.")
            raise HostsUpdatedInterrupt(skip_sync=reason == "skip")

        state = hvd.elastic.ObjectState(value=0)
        state.register_reset_callbacks([lambda: resets.append(hvd.allgather_object(hvd.rank()))])
        return train(state), resets

    assert job(worker) == [(value, [[0, 1, 2]]) for value in values]


def test_failures_in_a_sync_a_callback_and_a_restore_lose_no_checkpoint(job):
    def worker():
        places = ["sync", "callback", "restore"]

        def fail_once(place):
            if places and places[0] == place:
                places.pop(0)
                hvd.allreduce(np.ones(1 + hvd.rank()))

        class Fragile(hvd.elastic.ObjectState):
            def sync(self):
                fail_once("sync")
                super().sync()

            def restore(self):
                fail_once("restore")
                super().restore()

        state = Fragile(step=0)
        state.register_reset_callbacks([lambda: fail_once("callback")])
        if hvd.rank() == 0:
            state.step = 500
        return hvd.elastic.run(lambda state: state.step)(state), places

    assert job(worker) == [(500, [])] * 3


def test_an_error_that_recurs_without_a_commit_is_raised_on_all_ranks(job):
    def worker():
        starts = []

        @hvd.elastic.run
        def train(state):
            starts.append(state.step)
            if state.step < 4:
                state.step += 1
                state.commit()
            state.step += 100
            hvd.allreduce(np.ones(1 + hvd.rank()), name="ragged")

        state = hvd.elastic.ObjectState(step=0)
        with pytest.raises(hvd.HorovodInternalError, match=r"given up after 5 tries.*ragged"):
            train(state)
        return starts, state.step

    assert job(worker) == [([0, 1, 2, 3, 4, 4, 4, 4, 4], 4)] * 3


def test_a_commit_that_gets_no_further_does_not_keep_an_error_coming_for_ever(job):
    def worker():
        starts = []

        @hvd.elastic.run
        def train(state):
            starts.append(state.step)
            state.step = min(state.step + 1, 7)
            state.commit()
            hvd.allreduce(np.ones(1 + hvd.rank()), name="ragged")

        with pytest.raises(hvd.HorovodInternalError, match=r"given up after 5 tries.*ragged"):
            train(hvd.elastic.ObjectState(step=0))
        return starts

    assert job(worker) == [[*range(7), 7, 7, 7, 7, 7]] * 3


def test_a_translated_error_is_a_reset_whose_cause_rank_0_prints_in_one_line(job):
    def worker():
        errors = [OSError("Graph error:\n  stack\nHorovodInternalError: It is gone.\n  [[node]]")]

        def train(state):
            hvd.barrier()
            if errors:
                raise errors.pop()

        with contextlib.redirect_stderr(io.StringIO()) as log:
            run(train, translate=lambda error: isinstance(error, OSError))(
                hvd.elastic.ObjectState()
            )
        return log.getvalue()

    line = "adaptrain: reset to size 3, going on from the last commit. It is gone.\n"
    assert job(worker) == [line, "", ""]


def test_other_errors_and_nested_calls_are_raised_at_once(job):
    def worker():
        state = hvd.elastic.ObjectState()
        with pytest.raises(ZeroDivisionError):
            hvd.elastic.run(lambda state: 1 / 0)(state)
        with pytest.raises(ValueError, match="Decorate only the outer one"):
            hvd.elastic.run(hvd.elastic.run(lambda state: None))(state)

    job(worker)


def test_a_real_loss_is_raised(adaptrun):
    script = adaptrun.script("""
        import adaptrain as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print("attempt", flush=True)
            if rank == 1:
                os._exit(0)
            hvd.barrier()

        try:
            train(hvd.elastic.ObjectState())
        except hvd.HorovodInternalError as error:
            print("raised:", error)
    """)
    result = adaptrun.run("-np", "2", "--gloo", *script)

    assert result.stdout.count("attempt") == 2
    assert "rank 1" in result.stdout.partition("raised:")[2].lower()
