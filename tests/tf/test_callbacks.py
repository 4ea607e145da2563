"""The five callbacks."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.keras_training import Run, check
from support.remote import hvd_keras as hvd
from support.remote import keras


def fit(callbacks, epochs=1, steps=2, optimizer=None, **options):
    run = Run(True, [])
    optimizer = hvd.DistributedOptimizer(optimizer or keras.optimizers.SGD(0.5))
    # These tests are about the callbacks, and tracing would take most of their time.
    options.setdefault("run_eagerly", True)
    return run.fit(run.model(), optimizer, steps, epochs, callbacks, **options)


def test_a_checkpoint_that_only_the_root_has_loaded_reaches_all_ranks(any_keras):
    def scenario(run):
        model = run.model(seed=hvd.rank())
        optimizer = keras.optimizers.Adam(0.05 * (1 + hvd.rank()))
        if hvd.rank() == 0:
            Run(False, [7]).fit(model, optimizer, 2, run_eagerly=True)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)] * run.distributed
        optimizer = run.wrap(hvd.DistributedOptimizer, optimizer)
        run.fit(model, optimizer, 3, callbacks=callbacks, run_eagerly=True)
        return [*model.get_weights(), optimizer.iterations.numpy()]

    assert check(any_keras, scenario, 1e-5)[-1] == 5


def test_a_model_that_the_first_batch_builds_is_broadcast_without_its_local_layer(any_keras):
    def weights():
        own = keras.layers.Dense(2 + hvd.rank())

        class Lazy(keras.Model):
            def __init__(self):
                super().__init__()
                self.own, self.shared = own, keras.layers.Dense(2)

            def call(self, inputs):
                return self.shared(inputs) + self.own(inputs)[:, :2]

        own.build([None, 3])
        model = Lazy()
        optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.Adam(), local_layers=own)
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(1, local_variables=[own.kernel])
        callback.register_local_var(own.bias)
        Run(True, []).fit(model, optimizer, callbacks=[callback], run_eagerly=True)
        return model.shared.kernel.numpy().tobytes(), own.kernel.numpy()[0, 0]

    shared, local = zip(*any_keras(weights), strict=True)
    assert (len(set(shared)), len(set(local))) == (1, any_keras.size)


def test_the_first_step_has_the_loss_scale_of_the_roots_checkpoint(any_keras):
    def scenario(run):
        model, scale = run.model(), 2.0 ** (4 + 5 * hvd.rank())
        plain = keras.mixed_precision.LossScaleOptimizer(
            keras.optimizers.SGD(0.1), initial_scale=scale
        )
        if hvd.rank() == 0:
            Run(False, [7]).fit(model, plain, 1, run_eagerly=True)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)] * run.distributed
        run.fit(model, run.wrap(hvd.DistributedOptimizer, plain), 2, 1, callbacks, run_eagerly=True)
        return model.get_weights()

    check(any_keras, scenario)


def test_a_model_that_is_never_built_itself_is_broadcast_without_its_vocabulary(tf_keras):
    def weights():
        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.part = Run(True, []).model(seed=hvd.rank())
                self.several = {"first": keras.optimizers.SGD(1.0 + hvd.rank())}
                self.words = keras.layers.StringLookup()
                self.words.adapt(["a"] * (1 + hvd.rank()))

        model, callback = Pair(), hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        callback.set_model(model)
        callback.on_batch_end(0)
        return model.part.get_weights()[0].tobytes(), model.several[
            "first"
        ].learning_rate.numpy().item()

    assert len(set(tf_keras(weights))) == 1


def test_a_plain_optimizer_gets_a_warning(job):
    def warn():
        run = Run(True, [])
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        with pytest.warns(RuntimeWarning, match="each rank will train alone"):
            run.fit(run.model(), keras.optimizers.SGD(), 1, 1, callbacks, run_eagerly=True)

    job(warn)


def test_metrics_are_averaged_for_later_callbacks(any_keras):
    def history():
        def add(epoch, logs):
            logs.update(own=logs["loss"], rank=hvd.rank(), vector=np.full(2, hvd.rank()), text="x")
            if hvd.rank() == 1:
                logs["rare"] = 4
            losses.append(logs["loss"])

        losses = []
        adding = keras.callbacks.LambdaCallback(on_epoch_end=add)
        return fit([adding, hvd.callbacks.MetricAverageCallback()]).history, losses[0]

    histories, losses = zip(*any_keras(history), strict=True)
    mean = (any_keras.size - 1) / 2
    for rank, found in enumerate(histories):
        assert found["loss"] == [np.mean(losses)] != [losses[rank]]
        assert (found["rank"], found["text"]) == ([mean], ["x"])
        assert found["vector"][0].tolist() == [mean] * 2
        assert found.get("rare") == ([4] if rank == 1 else None)


def rates_with(callbacks, epochs, **options):
    rates = []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            rates.append(float(self.model.optimizer.learning_rate.numpy()))

    return rates, fit([*callbacks, Watch()], epochs, **options).history["lr"]


def test_warm_up_and_schedules(any_keras):
    def rates():
        schedule = hvd.callbacks.LearningRateScheduleCallback
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.12, 2),
            schedule(0.1, 0.5, start_epoch=3, end_epoch=5),
            schedule(0.01, lambda epoch: epoch, start_epoch=5, end_epoch=6, staircase=False),
        ]
        return rates_with(callbacks, 7)

    warming = np.linspace(0.12 / any_keras.size, 0.12, 5)[1:]
    wanted = [*warming, 0.12, 0.12, 0.1, 0.1, 0.05, 0.05, 0.05, 0.055, 0.055, 0.055]
    for found, logged in any_keras(rates):
        assert_allclose(found, wanted, rtol=1e-6)
        assert_allclose(logged, wanted[1::2], rtol=1e-6)


def test_warm_up_reaches_the_full_rate_with_steps_per_execution(job):
    def rates():
        callbacks = [hvd.callbacks.LearningRateWarmupCallback(0.25, 1)]
        return rates_with(callbacks, 2, steps=4, steps_per_execution=2)[0]

    assert_allclose(job(rates)[0], [0.125, 0.25 * 5 / 6, 0.25, 0.25], rtol=1e-6)


@pytest.mark.parametrize("corrects", [True, False])
def test_momentum_is_corrected_for_the_batch_after_a_change(any_keras, corrects):
    def position():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.zeros([1, 1])])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5))
        model.compile(optimizer, lambda _, output: output)
        callback = hvd.callbacks.LearningRateScheduleCallback(
            1.0, lambda epoch: 4 if epoch else 1, momentum_correction=corrects
        )
        model.fit(np.ones([1, 1]), np.ones([1, 1]), epochs=3, callbacks=[callback], verbose=0)
        return model.get_weights()[0].item()

    second = 0.5 * (4 if corrects else 1) + 4
    assert any_keras(position)[0] == -(1 + second + 0.5 * second + 4)


def test_rates_that_cannot_be_set_are_refused(any_keras):
    def refuse():
        decaying = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10))
        callback = hvd.callbacks.LearningRateWarmupCallback(0.1)
        with pytest.raises(ValueError, match="follows a schedule"):
            fit([callback], optimizer=decaying)
        callback.set_model(fit([]).model)
        callback.set_params({"steps": None})
        with pytest.raises(ValueError, match="Pass steps_per_epoch"):
            callback.on_train_begin()

    any_keras(refuse)


def test_only_the_best_model_is_saved(any_keras):
    def saved():
        def score(epoch, logs):
            logs["score"] = [3, 1, 2][epoch]

        scoring = keras.callbacks.LambdaCallback(on_epoch_end=score)
        best = hvd.callbacks.BestModelCheckpoint("score", mode="min")
        with pytest.raises(ValueError, match="set its filepath"):
            fit([scoring, best])
        with tempfile.TemporaryDirectory() as folder:
            best.filepath = Path(folder, "{epoch}.keras")
            fit([scoring, best], 3, 1)
            return sorted(path.name for path in Path(folder).iterdir())

    assert any_keras(saved)[0] == ["1.keras", "2.keras"]


def test_a_model_of_the_other_keras_is_refused(keras2_job):
    def refuse():
        import keras as keras3

        with pytest.raises(RuntimeError, match="Unset TF_USE_LEGACY_KERAS"):
            hvd.callbacks.MetricAverageCallback().set_model(keras3.Sequential())

    keras2_job(refuse)
