"""Checks that training with TensorFlow or Keras equals one process with all ranks' data."""

import sys

import cloudpickle
import numpy as np
from numpy.testing import assert_allclose

import adaptrain

ROWS = 4


class Run:
    """What a scenario needs to train as one of the ranks, or as the one process."""

    def __init__(self, distributed, ranks):
        self.distributed, self.ranks = distributed, ranks
        self.own_ranks = [adaptrain.rank()] if distributed else ranks
        self.batch_size = ROWS * len(self.own_ranks)

    def batch(self, step):
        """Inputs and targets."""
        parts = [
            np.random.default_rng([step, rank]).normal(size=(ROWS, 5)) for rank in self.own_ranks
        ]
        both = np.concatenate(parts).astype("float32")
        return both[:, :3], both[:, 3:]

    def data(self, steps):
        inputs, targets = zip(*map(self.batch, range(steps)), strict=True)
        return np.concatenate(inputs), np.concatenate(targets)

    def wrap(self, distribute, thing, **options):
        return distribute(thing, **options) if self.distributed else thing

    def model(self, *middle, seed=0):
        from adaptrain.keras._flavour import keras

        layers = [keras.layers.Dense(6, "tanh"), *middle, keras.layers.Dense(2)]
        return _seeded(keras.Sequential([keras.Input([3]), *layers]), seed)

    def fit(self, model, optimizer, steps=4, epochs=1, callbacks=(), **options):
        if optimizer is not None:
            model.compile(optimizer, "mse", **options)
        settings = {"batch_size": self.batch_size, "shuffle": False, "verbose": 0}
        return model.fit(*self.data(steps), epochs=epochs, callbacks=list(callbacks), **settings)


def model_with_table(seed):
    """One of its gradients is sparse on TensorFlow."""
    from adaptrain.keras._flavour import keras

    inputs = keras.Input([3])
    bins = keras.layers.Discretization([-1.0, -0.3, 0.3, 1.0])(inputs)
    rows = keras.layers.Flatten()(keras.layers.Embedding(5, 2)(bins))
    return _seeded(keras.Model(inputs, keras.layers.Dense(2)(rows)), seed)


def _seeded(model, seed):
    values = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(values.uniform(0.1, 0.9, tuple(weight.shape)).astype("float32"))
    return model


def check(job, scenario, tolerance=2e-6):
    """`scenario(run)` returns arrays, which all ranks must have bit for bit."""
    cloudpickle.register_pickle_by_value(sys.modules[scenario.__module__])
    outcomes = job(_run_both_ways, scenario)
    replicas = {b"".join(one.tobytes() for one in found) for found, _ in outcomes}
    assert len(replicas) == 1, "the replicas differ"
    for found, wanted in zip(*outcomes[0], strict=True):
        assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)
    return outcomes[0][0]


def _run_both_ways(scenario):
    def arrays(distributed):
        return list(map(np.array, scenario(Run(distributed, list(range(adaptrain.size()))))))

    return arrays(True), arrays(False) if adaptrain.rank() == 0 else None
