"""The collectives as ops: eagerly, in tf.function, in sessions and under XLA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.modes import evaluate
from support.remote import hvd, tf

GRAPH_MODES = ["eager", "function", "session"]
NUMBERS = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("mode", [*GRAPH_MODES, "xla"])
def test_allreduce_and_broadcast(job, mode):
    def check():
        own = np.arange(4).reshape(2, 2) + hvd.rank()

        def build():
            x = tf.constant(own, tf.float64)
            ops = (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)
            return {
                "ops": [hvd.allreduce(x, op=op) for op in ops],
                "dtypes": hvd.grouped_allreduce([tf.cast(x, one) for one in NUMBERS], op=hvd.Sum),
                "scaled": hvd.allreduce(x, prescale_factor=1 / 3, postscale_factor=0.1),
                "compressed": hvd.allreduce(tf.constant(2049.0), compression=hvd.Compression.fp16),
                "truncated": hvd.allreduce(tf.constant([-1, 1]) * (hvd.rank() ** 2)),
                "empty": hvd.allreduce(tf.zeros([0, 3]), name='"é\\ %s'),
                "copies": [hvd.broadcast(x, 2), hvd.broadcast(hvd.rank() == 1, 1)],
                "place": [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
            }

        found = evaluate(mode, build)
        every = np.arange(4).reshape(2, 2) + np.arange(3)[:, None, None]
        reductions = (np.mean, np.sum, np.min, np.max, np.prod)
        assert_array_equal(found["ops"], [reduce(every, 0) for reduce in reductions])
        for name, result in zip(NUMBERS, found["dtypes"], strict=True):
            assert result.dtype.name == name
            assert_array_equal(result.astype(float), every.sum(0))
        assert_allclose(found["scaled"], every.mean(0) / 30, rtol=1e-14)
        assert (found["compressed"], found["compressed"].dtype) == (2048, np.float32)
        assert found["truncated"].tolist() == [-1, 1]
        assert found["empty"].shape == (0, 3)
        assert [one.tolist() for one in found["copies"]] == [every[2].tolist(), True]
        return found["place"]

    assert job(check) == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]]


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_collectives_with_rows(job, mode):
    def check():
        rank = hvd.rank()

        def build():
            rows = tf.fill([rank, 2], rank)
            return (
                hvd.allgather(rows),
                hvd.grouped_allgather([rank == 1, tf.zeros([0, 2]), tf.fill([20000], 0.5)]),
                hvd.alltoall(tf.range(3) + 10 * rank),
                hvd.alltoall(tf.range(5) + 10 * rank, splits=[rank, 0, 2]),
                hvd.reducescatter(tf.range(4.0) * rank, op=hvd.Sum, postscale_factor=2),
                hvd.grouped_reducescatter([tf.range(2.0) + rank, tf.ones([3, 2], tf.int64)]),
            )

        gathered, group, even, (uneven, counts), share, shares = evaluate(mode, build)
        assert gathered.tolist() == [[1, 1], [2, 2], [2, 2]]
        assert (group[0].tolist(), group[1].shape) == ([False, True, False], (0, 2))
        assert_array_equal(group[2], np.full(60000, 0.5))
        assert even.tolist() == [rank, 10 + rank, 20 + rank]
        assert uneven.tolist() == [[10, 20, 21], [], [0, 1, 11, 12, 22, 23]][rank]
        assert (counts.dtype, counts.tolist()) == (np.int32, [[0, 1, 2], [0] * 3, [2] * 3][rank])
        assert share.tolist() == [[0, 6], [12], [18]][rank]
        assert [one.tolist() for one in shares] == [[[1], [2], []][rank], [[1, 1]]]

    job(check)


def test_shapes_are_inferred(job):
    def shapes(spec):
        def build(x):
            rows = (hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x))
            return hvd.allreduce(x), hvd.broadcast(x, 0), *rows, hvd.size_op(), hvd.join()

        graph = tf.function(build).get_concrete_function(tf.TensorSpec(spec)).graph
        assert not any("PyFunc" in op.type for op in graph.get_operations())
        return [None if one.shape.rank is None else one.shape.as_list() for one in graph.outputs]

    def check():
        assert shapes([6, None, 2]) == [[6, None, 2]] * 2 + [[None, None, 2]] * 3 + [[], []]
        assert shapes([])[:3] == [[], [], [None]]
        assert shapes(None) == [None] * 5 + [[], []]

    job(check)


def gradient_of(forward, x, weight):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = forward(x)
        loss = tf.reduce_sum(y * weight * tf.range(1.0, 1 + tf.cast(tf.size(y), tf.float32)))
    return tape.gradient(loss, x)


@pytest.mark.parametrize("mode", [*GRAPH_MODES, "tape around function"])
def test_gradients_follow_horovods_conventions(job, mode):
    def check():
        rank = hvd.rank()
        cases = [
            (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, name="a"), 2, [12, 24]),
            (lambda x: hvd.grouped_allreduce([tf.range(2), x, x])[1], 2, [2, 4]),
            (lambda x: hvd.broadcast(x, 1), 2, [2, 4] if rank == 1 else [0, 0]),
            (hvd.allgather, rank, [[], [2], [4, 6]][rank]),
            (lambda x: hvd.grouped_allgather([[1], x])[1], 1, [2 * (rank + 1)]),
            (lambda x: hvd.alltoall(x, [1, 0, 1])[0], 3, [rank + 1, 3 * (rank + 1), 0]),
            (lambda x: hvd.reducescatter(x, postscale_factor=2), 4, [2, 4, 4, 6]),
            (lambda x: hvd.reducescatter(x, op=hvd.Sum), 4, [3, 6, 6, 9]),
        ]
        wrap = tf.function if mode == "tape around function" else lambda forward: forward

        def build():
            return [gradient_of(wrap(one), tf.ones([n]), rank + 1.0) for one, n, _ in cases]

        found = evaluate(mode if mode in GRAPH_MODES else "eager", build)
        assert [one.tolist() for one in found] == [wanted for _, _, wanted in cases]

    job(check)


def test_gradients_under_xla_with_sizes_that_only_the_compiler_knows(job):
    def check():
        def forward(x):
            return hvd.allreduce(x, op=hvd.Sum) + hvd.broadcast(x, 1)

        options = {"jit_compile": True, "input_signature": [tf.TensorSpec([None])]}
        weight = hvd.rank() + 1.0
        inside = tf.function(lambda x: gradient_of(forward, x, weight), **options)
        for size in (2, 3):
            wanted = np.arange(1, size + 1) * (8 if hvd.rank() == 1 else 6)
            assert_array_equal(inside(tf.ones([size])), wanted)
        outside = gradient_of(tf.function(forward, **options), tf.ones([3]), weight)
        assert_array_equal(outside, wanted)

    job(check)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_indexed_slices_are_gathered(job, mode):
    def check():
        def build():
            rows = tf.constant([0, hvd.rank() + 1], [tf.int32, tf.int64][hvd.rank() % 2])
            own = tf.IndexedSlices(tf.fill([2, 1], 3.0), rows, tf.constant([5, 1]))
            mean = hvd.allreduce(own)
            total, dense = hvd.grouped_allreduce([own, tf.ones([])], op=hvd.Sum, name="mixed")
            for unsupported in ({"op": hvd.Max}, {"prescale_factor": 2}):
                with pytest.raises(NotImplementedError, match="only with Average or Sum"):
                    hvd.allreduce(own, **unsupported)
            return mean.indices, mean.values, tf.convert_to_tensor(total), dense

        rows, values, total, dense = evaluate(mode, tf.autograph.experimental.do_not_convert(build))
        assert (rows.tolist(), values.tolist()) == ([0, 1, 0, 2, 0, 3], [[1]] * 6)
        assert (total[:, 0].tolist(), dense) == ([9, 3, 3, 3, 0], 3)

    job(check)


def test_an_input_that_is_still_needed_keeps_its_values(job):
    def check():
        variable = tf.Variable(np.full(100_000, float(hvd.rank())))

        def build():
            doubled = variable * 2
            return hvd.grouped_allreduce([variable, doubled, doubled, variable + 1]), doubled

        for mode in ("eager", "function"):
            results, doubled = evaluate(mode, build)
            assert [set(one) for one in results] == [{1}, {2}, {2}, {2}]
            assert (set(doubled), set(variable.numpy())) == ({2 * hvd.rank()}, {hvd.rank()})

    job(check)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_process_sets(job, mode):
    def check():
        pair = hvd.add_process_set([0, 2])
        number, rank = pair.process_set_id, hvd.rank()

        def build():
            x = tf.fill([2], float(rank))
            return [
                hvd.allreduce(x, process_set=pair),
                hvd.broadcast(x, 2, process_set=pair),
                hvd.reducescatter(x, process_set=pair),
                gradient_of(lambda x: hvd.allgather(x, process_set=pair), x, 1.0),
            ]

        asked = evaluate(mode, lambda: (hvd.size_op(number), hvd.process_set_included_op(number)))
        assert asked == (2, rank != 1)
        if rank == 1:
            with pytest.raises(tf.errors.InvalidArgumentError, match="Rank 1 is not a member"):
                evaluate(mode, build)
        else:
            found = [one.tolist() for one in evaluate(mode, build)]
            assert found == [[1, 1], [2, 2], [1], [1 + rank, 2 + rank]]
        hvd.remove_process_set(pair)
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"has the id {number}"):
            evaluate(mode, lambda: hvd.size_op(number))

    job(check)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_variables_are_broadcast(job, mode):
    def check():
        def make():
            values = (np.full([2, 3], 0.5 + hvd.rank()), hvd.rank(), hvd.rank() == 1)
            return list(map(tf.Variable, values))

        if mode == "session":
            with tf.Graph().as_default():
                variables = [*make(), tf.compat.v1.Variable(hvd.rank(), use_resource=False)]
                hooks = [hvd.BroadcastGlobalVariablesHook(1)]
                with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
                    *found, old_kind = session.run(variables)
            assert old_kind == 1
        else:
            variables, others = make(), make()

            def build():
                hvd.broadcast_variables([], 0)
                hvd.broadcast_variables(variables, 1)
                return [one.read_value() for one in variables], hvd.broadcast_(others, 2)

            found, returned = evaluate(mode, build)
            assert returned[1] == others[1].numpy() == 2
        assert [one.tolist() for one in found] == [[[1.5] * 3] * 2, 1, True]

    job(check)


def test_objects(job):
    def check():
        own = {"rank": hvd.rank()}
        sent = hvd.broadcast_object(own, 1, None, "x"), hvd.broadcast_object_fn(2)(own)
        return sent, hvd.allgather_object(hvd.rank(), None, "x")

    assert job(check) == [(({"rank": 1}, {"rank": 2}), [0, 1, 2])] * 3
