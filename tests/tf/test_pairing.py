"""Ranks run a graph's ops in different orders, and still pair each call with its own."""

import tempfile
import time

import numpy as np
import pytest

from support.modes import evaluate
from support.remote import hvd, tf


def total(x, **options):
    return hvd.allreduce(x, op=hvd.Sum, **options)


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def late(value, seconds):
    """The value, after a wait that holds up no other op."""

    def wait():
        time.sleep(seconds)
        return np.float32(value)

    return tf.ensure_shape(tf.numpy_function(wait, [], tf.float32, stateful=False), [])


@pytest.mark.parametrize("mode", ["function", "session"])
def test_ranks_may_trace_named_calls_in_any_order_since_no_op_blocks(job, mode):
    def check():
        names = [str(number) for number in np.roll(range(12), 5 * hvd.rank())]
        found = evaluate(mode, lambda: {one: hvd.allreduce(float(one), name=one) for one in names})
        assert found == {name: float(name) for name in names}

    job(check)


@pytest.mark.parametrize("mode", ["function", "session", "saved"])
def test_a_function_that_is_called_twice_never_pairs_one_call_with_the_other(job, mode):
    def check():
        inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))

        def build(*ready):
            return [inner(one) for one in ready]

        def inputs():
            return [late(10.0**call, 0.1 * (call == hvd.rank())) for call in range(2)]

        if mode == "saved":
            module = tf.Module()
            module.build = tf.function(build, [tf.TensorSpec([])] * 2)
            with tempfile.TemporaryDirectory() as folder:
                tf.saved_model.save(module, folder)
                loaded = tf.saved_model.load(folder)
            assert evaluate("function", lambda: loaded.build(*inputs())) == [3, 30]
        else:
            assert evaluate(mode, lambda: build(*inputs())) == [3, 30]

    job(check)


@pytest.mark.parametrize("mode", ["function", "session", "xla"])
def test_loops_and_branches(job, mode):
    def check():
        def build():
            _, summed = tf.while_loop(
                lambda step, _: step < 20,
                lambda step, total: (step + 1, total + hvd.allreduce(step * step, op=hvd.Sum)),
                (0, 0),
            )
            chosen = tf.cond(
                tf.equal(hvd.rank_op(), 0),
                lambda: hvd.allreduce(tf.constant(7), name="x", ignore_name_scope=True),
                lambda: hvd.allreduce(tf.constant(1), name="x", ignore_name_scope=True),
            )
            return summed, chosen

        assert evaluate(mode, build) == (3 * sum(step * step for step in range(20)), 3)

    job(check)


def test_a_rank_may_trace_more_often_than_the_others(job):
    def check():
        gather = tf.function(lambda x: hvd.allgather(x))
        for step in range(3):
            rows = 1 + step * (hvd.rank() == 0)
            assert gather(tf.ones([rows])).shape == [3 + step]
        return gather.experimental_get_tracing_count()

    assert job(check) == [3, 1, 1]


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_join_takes_its_place_among_a_ranks_calls(job, mode):
    def check():
        def build():
            steps = range(1 + hvd.rank())
            sums = [hvd.allreduce(late(1, 0.03), op=hvd.Sum) for _ in steps]
            return sums, hvd.join(), hvd.allreduce(1, op=hvd.Sum, name=f"after in {mode}")

        return evaluate(mode, build)

    assert job(check) == [([3], 2, 3), ([3, 2], 2, 3), ([3, 2, 1], 2, 3)]


def test_a_session_with_the_old_kind_of_loop(job):
    def run():
        tf.compat.v1.disable_control_flow_v2()
        try:
            return evaluate(
                "session",
                lambda: tf.while_loop(
                    lambda step, _: step < 20,
                    lambda step, total: (step + 1, total + step * hvd.allreduce(step, op=hvd.Sum)),
                    (0, 0),
                )[1],
            )
        finally:
            tf.compat.v1.enable_control_flow_v2()

    assert job(run) == [3 * sum(step * step for step in range(20))] * 3


def held_up(x, seconds):
    """`x`, which comes late. So does its gradient."""
    return tf.custom_gradient(lambda x: (x + late(0, seconds), lambda g: g + late(0, seconds)))(x)


@pytest.mark.parametrize("way", ["tape around", "persistent tape inside", "tape around xla"])
def test_gradients_of_one_function_pair_with_their_own_calls(job, way):
    def gradients():
        is_compiled = way == "tape around xla"
        inner, inputs = function(total), [tf.constant(1.0), tf.constant(1.0)]

        def forward():
            delays = [0.1 * (hvd.rank() == call) for call in range(2)]
            outputs = map(inner, inputs)
            first, second = outputs if is_compiled else map(held_up, outputs, delays)
            return first + 100 * second

        def differentiate():
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(inputs)
                loss = function(forward, jit_compile=is_compiled)()
            return tape.gradient(loss, inputs), tape.gradient(loss, inputs, tf.constant(2.0))

        return evaluate("function" if "inside" in way else "eager", differentiate)

    assert job(gradients) == [([3, 300], [6, 600])] * 3


@pytest.mark.parametrize("mode", ["function", "session", "xla"])
def test_gradients_through_branches_and_loops(job, mode):
    def gradients():
        def build():
            x = tf.constant(2.0)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.cond(hvd.size_op() > 0, lambda: total(x * x), lambda: x)
                step = lambda count, y: (count + 1, total(y))  # noqa: E731
                _, y = tf.while_loop(lambda count, _: count < 2, step, (0, y), maximum_iterations=2)
            return y, tape.gradient(y, x)

        return evaluate(mode, tf.autograph.experimental.do_not_convert(build))

    assert job(gradients) == [(108, 108)] * 3


def test_a_gradient_of_ones_own_may_make_calls_within_a_branch(job):
    def gradient():
        copy = tf.custom_gradient(lambda x: (tf.identity(x), total))

        def build():
            x = tf.constant(1.0)
            return tf.gradients(tf.cond(hvd.size_op() > 0, lambda: copy(x), lambda: x), x)

        return evaluate("function", build)

    assert job(gradient) == [[3]] * 3


def test_nested_loops_of_a_session_and_a_branch_that_only_one_rank_has(job):
    def sums():
        def wait(x):
            time.sleep(0.1 * (x == 10 ** hvd.rank()))
            return x

        def call(x):
            arrived = tf.numpy_function(wait, [x], tf.float32, stateful=False)
            return total(tf.ensure_shape(arrived, []), name="x", ignore_name_scope=True)

        def nested():
            return tf.map_fn(
                lambda row: tf.map_fn(call, row), tf.constant([[1.0, 10], [100, 1000]])
            )

        def with_extra_branch():
            is_known = hvd.size_op() > 0
            extra = hvd.rank() or tf.cond(is_known, lambda: 0, lambda: 1, name="extra")
            one = tf.constant(1)
            return tf.identity(extra), tf.cond(is_known, lambda: total(one), lambda: one, name="x")

        return evaluate("session", nested).tolist(), evaluate("session", with_extra_branch)[1]

    assert job(sums) == [([[3, 30], [300, 3000]], 3)] * 3


def test_a_compiled_call_never_pairs_with_an_op(job):
    def sums():
        compiled = function(total, jit_compile=True)
        compiled(tf.constant(0.0))

        def build():
            first, second = (late(10.0**call, 0.1 * (call == hvd.rank())) for call in range(2))
            return total(first), compiled(second)

        return evaluate("function", build)

    assert job(sums) == [(3, 30)] * 3


def test_a_join_that_was_traced_earlier_keeps_its_place_among_new_calls(job):
    def sums():
        join = function(lambda: hvd.join())
        join()

        def build():
            before = total(late(1, 0.1 * (hvd.rank() == 0)), name="before an old join")
            return before, join() >= 0, total(1, name="after an old join")

        return evaluate("function", build)

    assert job(sums) == [(3, True, 3)] * 3


def test_a_joined_rank_stands_in_for_gradients_and_then_goes_on(job):
    def sums():
        found = None
        if hvd.rank() > 0:
            x = tf.constant(1.0)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = total(x, name="x")
            found = float(tape.gradient(y, x))
        hvd.join()
        return found, int(total(1))

    assert job(sums) == [(None, 3), (2, 3), (2, 3)]
