"""Mistakes raise Horovod's exception types, and leave the job usable."""

import os
import threading
from unittest import mock

import pytest

from support.remote import hvd, tf


def assert_usable():
    assert int(hvd.allreduce(1, op=hvd.Sum)) == 3


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_ranks_that_disagree(job, mode):
    def check():
        odd = hvd.rank() == 2
        for call, message in [
            (lambda: hvd.allreduce(tf.ones([2 + odd])), r"rank 2 passed shape \[3\]"),
            (lambda: hvd.allreduce(1 if odd else 1.0), "rank 2 passed int32"),
            (lambda: hvd.allreduce(1, op=hvd.Min if odd else hvd.Max), "rank 2 passed op=Min"),
            (lambda: hvd.broadcast(1, int(odd)), "rank 2 passed root_rank=1"),
        ]:
            compiled = tf.function(call, autograph=False, jit_compile=mode == "xla")
            with pytest.raises(tf.errors.FailedPreconditionError, match=message):
                call() if mode == "eager" else compiled()
        assert_usable()

    job(check)


def test_a_mistake_of_one_rank_fails_the_call_on_all(job):
    def check():
        invalid, rows = tf.errors.InvalidArgumentError, tf.ones([3])
        for call, good, bad, error, message in [
            (lambda root: hvd.broadcast(1, root), 0, 3, invalid, "root_rank is 3, but"),
            (lambda root: hvd.broadcast(1, root), 0, 2**32, invalid, "root_rank is 4294967296"),
            (lambda splits: hvd.alltoall(rows, splits), None, [1, 1], invalid, "each of 3 ranks"),
            (lambda splits: hvd.alltoall(rows, splits), None, [4, -1, 0], invalid, "0 or more"),
            (lambda splits: hvd.alltoall(rows, splits), None, [2, 1, 1], invalid, "3 rows"),
            (lambda splits: hvd.alltoall(rows, splits), None, [[1, 1, 1]], invalid, "a vector"),
            (lambda splits: hvd.alltoall(rows, splits), None, [1.0] * 3, ValueError, "integers"),
            (hvd.alltoall, rows, tf.ones([4]), invalid, "cannot be split evenly"),
            (hvd.reducescatter, rows, 1.0, invalid, "A scalar has no rows"),
            (hvd.allgather, rows, ["text"], invalid, "neither numbers nor booleans"),
            (lambda x: hvd.allreduce(x, op=hvd.Adasum), 1.0, 1, invalid, "not defined for int32"),
            (lambda op: hvd.allreduce(1, op=op), hvd.Sum, 9, ValueError, "op is 9"),
            (lambda op: hvd.reducescatter(rows, op=op), hvd.Sum, hvd.Max, ValueError, "only Av"),
            (lambda old: hvd.allreduce(1, old, op=hvd.Sum), None, True, ValueError, "not both"),
            (hvd.grouped_allreduce, [rows], [], ValueError, "tensors is empty"),
            (hvd.allreduce, rows, None, ValueError, "None"),
        ]:
            at_fault = hvd.rank() == 1
            expected = error if at_fault else tf.errors.FailedPreconditionError
            with pytest.raises(expected, match=message):
                call(bad if at_fault else good)
        assert_usable()

    job(check)


def test_a_name_that_is_in_flight_is_refused(job):
    def check():
        import adaptrain

        handle = adaptrain.allreduce_async(1, name="taken") if hvd.rank() == 0 else None
        if hvd.rank() == 0:
            with pytest.raises(tf.errors.InvalidArgumentError, match="still in flight"):
                hvd.allreduce(1, name="taken")
        assert_usable()
        adaptrain.synchronize(handle or adaptrain.allreduce_async(1, name="taken"))

    job(check)


def test_variables_that_differ_in_shape_all_stay_as_they_were(job):
    def check():
        variables = [tf.Variable(hvd.rank()), tf.Variable(tf.ones([1 + hvd.rank() // 2]))]
        with pytest.raises(tf.errors.FailedPreconditionError, match="tensor 1, rank 2"):
            hvd.broadcast_variables(variables, 0)
        with pytest.raises(TypeError, match="Only variables"):
            hvd.broadcast_variables([tf.ones([])], 0)
        with pytest.raises(RuntimeError, match="Use broadcast_variables"):
            hvd.broadcast_global_variables(0)
        return int(variables[0])

    assert job(check) == [0, 1, 2]


def test_what_xla_cannot_compile_says_what_to_change(job):
    def check():
        for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda _: hvd.join()):
            with pytest.raises(NotImplementedError, match="Pass jit_compile=False"):
                tf.function(call, autograph=False, jit_compile=True)(tf.ones([3]))
        for target, value, message in [
            ("tensorflow.config.get_visible_devices", ["GPU"], "only for the CPU"),
            ("adaptrain.tensorflow._xla.xla_fault", "unknown version", "unknown version"),
        ]:
            with (
                mock.patch(target, return_value=value),
                pytest.raises(NotImplementedError, match=f"{message}.*jit_compile=False"),
            ):
                tf.function(lambda: hvd.allreduce(1.0), autograph=False, jit_compile=True)()

    job(check)


def test_only_allreduce_works_while_a_rank_has_joined(job):
    def check():
        if hvd.rank() != 0:
            with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 called join"):
                hvd.allgather([1])
        hvd.join()

    job(check)


def test_a_forked_child_is_refused(job):
    def check():
        assert_usable()
        if (child := os.fork()) == 0:
            threading.Timer(30, os._exit, [2]).start()
            try:
                hvd.allreduce(1, op=hvd.Sum)
            except tf.errors.InvalidArgumentError as error:
                os._exit(0 if "forked child" in error.message else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert_usable()

    job(check)


def test_calls_fail_once_a_peer_has_left_and_their_graph_serves_the_next_job(job):
    def check():
        count = tf.function(lambda: hvd.allreduce(1, op=hvd.Sum))
        hvd.shutdown()  # A job that has had process sets would wait for all.
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Call init\(\) first"):
            count()
        hvd.init()
        if hvd.rank() != 1:
            with pytest.raises(tf.errors.UnknownError, match="rank 1"):
                count()
        hvd.shutdown()
        hvd.init()
        return int(count())

    assert job(check) == [3, 3, 3]
