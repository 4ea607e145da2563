"""An elastic job of two ranks. In each of its parts the older worker dies, and a new one joins.

Each worker that finishes a part writes down its results, beside those of one process.
"""

import functools
import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import horovod.keras as hvd
import numpy as np

from adaptrain import _regrouping
from adaptrain.keras._flavour import BACKEND, keras
from support.keras_training import Run, model_with_table

WORKER = json.loads(os.environ["_ADAPTRAIN_RENDEZVOUS"])["rank"]
JIT = "--jit" in sys.argv
EPOCHS, STEPS = 2, 5
DEATH, ARRIVAL = 3, 5


def begin_step(state, step, victim):
    if (step, WORKER) == (DEATH, victim):
        os.kill(os.getpid(), signal.SIGKILL)
    while step == ARRIVAL and not _regrouping.pending_change():
        time.sleep(0.05)
    state.sizes.append(hvd.size())


def report(part, state, found, wanted):
    results = state.sizes, [np.array(one) for one in found], [np.array(one) for one in wanted]
    Path(f"{part}.{WORKER}").write_bytes(pickle.dumps(results))


def network(distributed):
    kind = keras.layers.BatchNormalization
    if distributed and BACKEND == "tensorflow":
        from horovod.tensorflow import SyncBatchNormalization as kind
    middle = [kind(momentum=0.5)] if BACKEND == "tensorflow" else []
    run = Run(distributed, [])
    model = run.model(*middle, seed=WORKER if distributed else 0)
    optimizer = run.wrap(hvd.DistributedOptimizer, keras.optimizers.SGD(0.05, momentum=0.9))
    model.compile(optimizer, "mse", jit_compile=JIT and distributed, run_eagerly=not distributed)
    return model


def train_with_fit():
    model = network(True)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0, sizes=[])
    # No other rank takes this step when a newcomer does.
    model.fit(*Run(True, []).batch(99), verbose=0)
    state.restore()
    callbacks = [
        hvd.elastic.CommitStateCallback(state, 2),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: begin_step(
                state, state.epoch * STEPS + batch, 0
            )
        ),
    ]

    @hvd.elastic.run
    def train(state):
        run, first = Run(True, []), state.epoch * STEPS + state.batch
        batches = (run.batch(step) for step in range(first, 99))
        options = {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0}
        model.fit(batches, epochs=EPOCHS - state.epoch, callbacks=callbacks, **options)
        return True

    if train(state):
        alone = network(False)
        for step, size in enumerate(state.sizes):
            alone.train_on_batch(*Run(False, range(size)).batch(step))
        report("fit", state, model.get_weights(), alone.get_weights())


def train_with_tape():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    def learn(model, optimizer, wrap, inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(inputs) - targets) ** 2)
        gradients = wrap(tape).gradient(loss, model.trainable_weights)
        assert JIT or any(isinstance(one, tf.IndexedSlices) for one in gradients)
        dense = map(tf.convert_to_tensor, gradients)
        optimizer.apply_gradients(zip(dense, model.trainable_weights, strict=True))

    model, optimizer = model_with_table(WORKER), keras.optimizers.Adagrad(0.1)
    distributed = functools.partial(learn, model, optimizer, hvd.DistributedGradientTape)
    step = tf.function(distributed, jit_compile=JIT, autograph=False)
    state = hvd.elastic.TensorFlowKerasState(model, optimizer, sizes=[])
    traces = []

    @hvd.elastic.run
    def train(state):
        for number in range(len(state.sizes), EPOCHS * STEPS):
            begin_step(state, number, 1)
            step(*Run(True, []).batch(number))
            traces.append(step.experimental_get_tracing_count())
            if number % 2:
                state.commit()

    train(state)
    assert len(set(traces)) == 1
    # Worker 1 was rank 0 when this part began.
    alone, optimizer = model_with_table(1), keras.optimizers.Adagrad(0.1)
    for number, size in enumerate(state.sizes):
        learn(alone, optimizer, lambda tape: tape, *Run(False, range(size)).batch(number))
    report("tape", state, model.get_weights(), alone.get_weights())


hvd.init()
train_with_fit()
if BACKEND == "tensorflow":
    train_with_tape()
