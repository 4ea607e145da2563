"""SyncBatchNormalization."""

import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.keras_training import check
from support.remote import hvd, keras, tf


@pytest.mark.parametrize("jit", [False, True])
def test_fit_matches_batch_normalisation_in_one_process(tf_keras, jit):
    def scenario(run):
        kind = hvd.SyncBatchNormalization if run.distributed else keras.layers.BatchNormalization
        model = run.model(kind(momentum=0.5), keras.layers.Dense(3, "tanh"), kind(momentum=0.5))
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model.keras")
            model = keras.models.load_model(f"{folder}/model.keras")
        optimizer = run.wrap(hvd.DistributedOptimizer, keras.optimizers.SGD(0.05))
        run.fit(model, optimizer, jit_compile=jit and run.distributed)
        return model.get_weights()

    check(tf_keras, scenario, 1e-4)


def normalised(every, own, axes):
    return (own - every.mean(axes, keepdims=True)) / np.sqrt(every.var(axes, keepdims=True) + 1e-3)


def test_uneven_and_empty_batches_with_a_large_mean_and_channels_first(tf_keras):
    def compare():
        rows = [0, 5, 2][: hvd.size()]
        every = np.random.default_rng(0).normal(1000, 1, (sum(rows), 3, 2, 2)).astype("float32")
        own = np.split(every, np.cumsum(rows))[hvd.rank()]
        layer = hvd.SyncBatchNormalization(axis=1, momentum=0)
        wanted = normalised(every.astype(float), own, (0, 2, 3))
        assert_allclose(layer(own, training=True), wanted, atol=1e-3)
        assert_allclose(
            layer.moving_variance.numpy(), every.astype(float).var((0, 2, 3)), rtol=1e-5
        )
        if hvd.rank() == 1:
            assert_allclose(layer(own, training=False), wanted, atol=1e-3)

    tf_keras(compare)


def test_masked_steps_do_not_count(tf_keras):
    def compare():
        every = np.random.default_rng(0).normal(size=(hvd.size(), 4, 2)).astype("float32")
        mask = np.arange(4) <= np.arange(hvd.size())[:, None]
        own = slice(hvd.rank(), hvd.rank() + 1)
        found = hvd.SyncBatchNormalization()(every[own], mask=tf.constant(mask[own]), training=True)
        assert_allclose(found[0], normalised(every[mask], every[own][0], 0), atol=1e-5)
        with pytest.raises(ValueError, match="cannot be fused"):
            hvd.SyncBatchNormalization(fused=True)

    tf_keras(compare)


@pytest.mark.parametrize("jit", [False, True])
def test_a_traced_step_uses_the_new_size_once_the_job_has_changed(job, jit):
    def means():
        layer, rank = hvd.SyncBatchNormalization(momentum=0), hvd.rank()

        @tf.function(jit_compile=jit)
        def step():
            layer(tf.fill([2, 1], 6.0 * rank), training=True)
            return layer.moving_mean[0], hvd.allreduce(6.0 * rank), hvd.size_op()

        found = [list(map(float, step()))]
        hvd.shutdown()
        if rank < 2:
            hvd.init([0, 1])
            found.append(list(map(float, step())))
            hvd.shutdown()
        else:
            with pytest.raises(ValueError, match="not"):
                hvd.init([0, 1])
        hvd.init()
        return found

    assert job(means)[:2] == [[[6, 6, 3], [3, 3, 2]]] * 2
