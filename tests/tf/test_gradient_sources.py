"""Gradients are reduced once, wherever a program gets them and whatever its optimizer does."""

import copy
import pickle

import numpy as np
import pytest

from support.keras_training import check
from support.remote import hvd, hvd_keras, keras, tf


def summing(run, kind, passes=1):
    """Under Sum, a second reduction would show. Gives the optimizer and each rank's loss."""
    plain = keras.optimizers.SGD(0.1)
    if kind == "v1":
        plain = tf.compat.v1.train.GradientDescentOptimizer(0.1)
    optimizer = run.wrap(
        hvd.DistributedOptimizer, plain, op=hvd.Sum, backward_passes_per_step=passes
    )
    weight = sum(rank + 1.0 for rank in run.own_ranks) * (1 if run.distributed else passes)
    return optimizer, lambda variable: weight * tf.reduce_sum(variable**2)


def make_variables(optimizer):
    variables = [tf.Variable([1.0, 2.0]), tf.Variable([3.0])]
    if hasattr(keras, "ops") and not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        variables = [keras.Variable(one.numpy()) for one in variables]
    if hasattr(optimizer, "build"):
        optimizer.build(variables)
    return variables


def local_pairs(loss_of, variable):
    with tf.GradientTape() as tape:
        loss = loss_of(variable)
    return [(tape.gradient(loss, variable), variable)]


def computed_pairs(run, optimizer, loss_of, variable):
    if not run.distributed:
        return local_pairs(loss_of, variable)
    return optimizer.compute_gradients(lambda: loss_of(variable), [variable])


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("kind", ["keras", "v1"])
def test_two_computations_before_their_applications_and_then_own_gradients(tf_keras, kind, passes):
    def scenario(run):
        optimizer, loss_of = summing(run, kind, passes)
        variables = make_variables(optimizer)
        for _ in range(passes if run.distributed else 1):
            for pairs in [computed_pairs(run, optimizer, loss_of, one) for one in variables]:
                optimizer.apply_gradients(pairs)
        for _ in range(passes if run.distributed else 1):
            optimizer.apply_gradients(local_pairs(loss_of, variables[0]))
        return [one.numpy() for one in variables]

    check(tf_keras, scenario)


def test_computing_and_applying_in_separate_functions_that_are_traced_again(tf_keras):
    def scenario(run):
        optimizer, loss_of = summing(run, "keras")
        variable, _ = make_variables(optimizer)
        compute = tf.function(lambda: computed_pairs(run, optimizer, loss_of, variable)[0][0])
        apply = tf.function(lambda gradient, _: optimizer.apply_gradients([(gradient, variable)]))
        for step in range(2):
            apply(compute(), step)
        return [variable.numpy()]

    check(tf_keras, scenario)


def test_get_gradients_in_a_graph(tf_keras):
    def scenario(run):
        optimizer, loss_of = summing(run, "keras")
        variable, _ = make_variables(optimizer)

        @tf.function
        def step():
            pairs = local_pairs(loss_of, variable)
            if run.distributed:
                pairs = [(*optimizer.get_gradients(loss_of(variable), [variable]), variable)]
            optimizer.apply_gradients(pairs)
            return pairs[0][0]

        return [step(), variable.numpy()]

    check(tf_keras, scenario)


def test_a_session_trusts_only_what_comes_from_the_reduced_gradients(job):
    def calls_and_values():
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            variables = [tf.compat.v1.Variable(0.0) for _ in range(3)]
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1))
            loss = hvd.rank() * tf.add_n(variables)
            (first, _), _ = optimizer.compute_gradients(loss, variables[:2])
            gradients = [2 * first, *tf.gradients(loss, variables[1:])]
            train = optimizer.apply_gradients(zip(gradients, variables, strict=True))
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(train)
            calls = [op for op in graph.get_operations() if op.type == "AdaptrainAllreduce"]
            return [len(op.get_attr("T")) for op in calls], session.run(variables)

    assert job(calls_and_values) == [([2, 1, 1], [-2, -1, -1])] * 3


def test_gradients_of_several_accumulations_cannot_be_applied_together(job):
    def refuse():
        plain = tf.compat.v1.train.GradientDescentOptimizer(1)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        first, second = tf.Variable(1.0), tf.Variable(1.0)
        pairs = optimizer.compute_gradients(lambda: first * 2, [first])
        with pytest.raises(ValueError, match="one call of compute_gradients"):
            optimizer.apply_gradients([*pairs, (tf.constant(1.0), second)])

    job(refuse)


def test_aggregating_by_hand_in_keras_2(keras2_job):
    def scenario(run):
        optimizer, loss_of = summing(run, "keras")
        variable, _ = make_variables(optimizer)
        ((gradient, _),) = optimizer.aggregate_gradients(local_pairs(loss_of, variable))
        limited = tf.minimum(gradient, 7)
        optimizer.apply_gradients([(limited, variable)], skip_gradients_aggregation=True)
        return [variable.numpy()]

    check(keras2_job, scenario)


def test_a_subclass_sees_reduced_gradients_and_keeps_what_its_config_lacks(tf_keras):
    def scenario(run):
        class Limited(keras.optimizers.SGD):
            def __init__(self, limits=(-9, 9), **options):
                super().__init__(**options)
                self.limits = limits

            def apply_gradients(self, pairs):
                limited = [(tf.clip_by_value(one, *self.limits), other) for one, other in pairs]
                return super().apply_gradients(limited)

        model, plain = run.model(), Limited((-0.1, 0.1), learning_rate=0.1)
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
        run.batch_size *= 1 if run.distributed else 2
        run.fit(model, run.wrap(hvd.DistributedOptimizer, plain, **options))
        return model.get_weights()

    check(tf_keras, scenario)


@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_of_the_optimizer_is_distributed_and_keeps_its_count(keras3, way):
    def scenario(run):
        model, plain = run.model(), keras.optimizers.SGD(0.1)
        plain.iterations.assign(5)
        optimizer = run.wrap(hvd_keras.DistributedOptimizer, plain)
        copied = (
            copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
        )
        run.fit(model, copied, 2, run_eagerly=True)
        if run.distributed:
            optimizer.register_local_var(model.weights[0])
            with pytest.raises(TypeError, match="which variables are local"):
                copy.deepcopy(optimizer)
        return [*model.get_weights(), optimizer.iterations.numpy()]

    assert check(keras3, scenario)[-1] == 5


def test_the_state_of_float8_layers_is_the_ranks_maximum(keras3):
    def history():
        model = keras.Sequential([keras.Input([1]), layer := keras.layers.Dense(1)])
        layer.quantize("float8")
        data = np.full([1, 1], 2049.0 + hvd_keras.rank()), np.zeros([1, 1])
        options = {"op": hvd_keras.Sum, "compression": hvd_keras.Compression.fp16}
        optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(), **options)
        model.compile(optimizer, "mae")
        model.train_on_batch(*data)
        found = layer.inputs_amax_history.numpy()[0]
        optimizer = hvd_keras.DistributedOptimizer(
            keras.optimizers.SGD(), backward_passes_per_step=2
        )
        model.compile(optimizer, "mae")
        with pytest.raises(ValueError, match="gradient_accumulation_steps instead"):
            model.train_on_batch(*data)
        return found

    assert keras3(history) == [2048 + keras3.size] * keras3.size


def test_an_optimizer_may_be_wrapped_before_init(job):
    def scenario(run):
        if run.distributed:
            hvd.shutdown()
        optimizer, loss_of = summing(run, "keras")
        hvd.init()
        variable, _ = make_variables(optimizer)
        optimizer.apply_gradients(local_pairs(loss_of, variable))
        return [variable.numpy()]

    check(job, scenario)
