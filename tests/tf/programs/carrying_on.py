"""A job of three ranks that carries on after rank 0 has died in the middle of `fit`.

The others write down each result, beside what it should be.
"""

import os
import pickle
import signal
import sys
import warnings
from pathlib import Path

import horovod.keras as hvd
import numpy as np

from adaptrain.keras._flavour import BACKEND, keras
from support.keras_training import Run, model_with_table

JIT = "--jit" in sys.argv
STEPS, DEATH = 4, 2
ALL, LEFT = [0, 1, 2], [1, 2]
results = {}


def die(batch, logs):
    if (batch, hvd.rank()) == (DEATH, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def fit(build, ranks_by_step, *callbacks):
    """The model starts as that of the first rank of the first step."""
    model, alone = build(True, hvd.rank()), build(False, ranks_by_step[0][0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, momentum=0.9))
    ours = hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()
    steps = len(ranks_by_step)
    history = Run(True, []).fit(model, optimizer, steps, 1, [*ours, *callbacks], jit_compile=JIT)
    alone.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", run_eagerly=True)
    for step, ranks in enumerate(ranks_by_step):
        alone.train_on_batch(*Run(False, ranks).batch(step))
    return model.get_weights(), alone.get_weights(), history.history["loss"]


def normalising(distributed, seed):
    if BACKEND != "tensorflow":
        return Run(False, []).model(seed=seed)
    kind = hvd_tf.SyncBatchNormalization if distributed else keras.layers.BatchNormalization
    return Run(False, []).model(kind(momentum=0.5), seed=seed)


def tape_gradients():
    table, own = tf.Variable(tf.ones([3])), tf.Variable(1.0)

    def gradients():
        with tf.GradientTape() as tape:
            loss = 6 * (own + tf.reduce_sum(tf.gather(table, [hvd.rank()])))
        tape = hvd_tf.DistributedGradientTape(tape)
        tape.register_local_source(own)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, [table, own])))

    return gradients, tf.function(gradients, jit_compile=JIT, autograph=False)


def gradient_of(collective):
    inputs = tf.ones([7])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = hvd.rank() * tf.reduce_sum(collective(inputs))
    return tape.gradient(loss, inputs)


def check_collectives():
    gradients = {
        "alltoall": (lambda x: hvd_tf.alltoall(x, [1, 2, 3])[0], [0, 1, 1, 2, 2, 2, 0]),
        "even alltoall": (lambda x: hvd_tf.alltoall(x[:6]), [0, 0, 1, 1, 2, 2, 0]),
        "reducescatter": (lambda x: hvd_tf.reducescatter(x, op=hvd.Sum), [0, 0, 0, 2, 2, 4, 4]),
        "allgather": (hvd_tf.allgather, [1.5] * 7),
    }
    for name, (collective, wanted) in gradients.items():
        traced = tf.function(gradient_of, autograph=False)
        results[f"gradient of {name}"] = [gradient_of(collective), traced(collective)], [wanted] * 2
    variable = tf.Variable(hvd.rank())
    hvd_tf.broadcast_variables([variable], 0)
    results["variables"] = [variable.numpy()], [1]
    # The rank that has joined counts, and the one that is lost does not.
    share = None
    if hvd.rank() == 1:
        share = hvd_tf.allreduce(tf.IndexedSlices(tf.constant([6.0]), tf.constant([0]))).values
    hvd_tf.join()
    results["sparse with a joined rank"] = [hvd.broadcast_object(share, 1)], [[3]]


hvd.init()
if BACKEND == "tensorflow":
    import horovod.tensorflow as hvd_tf
    import tensorflow as tf

    eager, traced = tape_gradients()
    results["tape before"] = traced(), [[2, 2, 2], 2]
killer = keras.callbacks.LambdaCallback(on_train_batch_begin=die)
*results["fit"], losses = fit(normalising, [ALL] * DEATH + [LEFT] * (STEPS - DEATH), killer)
results["metrics"] = losses, hvd.allgather_object(losses)[0]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    *results["fit without its root"], _ = fit(lambda _, seed: model_with_table(seed), [LEFT] * 2)
if BACKEND == "tensorflow":
    results["tape"] = [*eager(), *traced()], [[0, 3, 3], 3] * 2
    check_collectives()
arrays = {name: [list(map(np.array, side)) for side in pair] for name, pair in results.items()}
said = [str(one.message) for one in caught]
Path(f"results.{hvd.rank()}").write_bytes(pickle.dumps((arrays, said)))
