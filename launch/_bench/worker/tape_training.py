"""Gradient-tape steps on the residual MLP, checked against one process on the combined batch.

The model is made of plain variables, since Keras's optimizers reduce gradients themselves under a
strategy. This way the contenders differ in nothing but how they obtain the averaged gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from adaptrain.launch._bench.cases import Case
from adaptrain.launch._bench.worker import mlp

_NORM_EPSILON = 1e-5  # PyTorch's default.

Batch = tuple[tf.Tensor, tf.Tensor]
Loss = Callable[[], tf.Tensor]
# Returns the gradients of the loss, averaged over all ranks.
Differentiate = Callable[[Loss, list[tf.Variable]], list[tf.Tensor]]


def use_one_thread() -> None:
    """As PyTorch's ranks do. It must precede TensorFlow's first operation."""
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


def describe_tensorflow() -> dict[str, object]:
    return {
        "tensorflow": tf.__version__,
        "intra_op_threads": tf.config.threading.get_intra_op_parallelism_threads(),
        "inter_op_threads": tf.config.threading.get_inter_op_parallelism_threads(),
    }


def local_gradients(loss: Loss, variables: list[tf.Variable]) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        value = loss()
    return list(tape.gradient(value, variables))


class TapeTraining:
    """Every round starts from the same weights and takes the same batches.

    Rank 0 is checked against the reference, and the other ranks against rank 0, by their digests.
    """

    def __init__(self, case: Case, rank: int, size: int, differentiate: Differentiate) -> None:
        self._rank, self._size = rank, size
        self._steps = case.lead_in + case.calls
        self._model = _Model()
        self._step = tf.function(
            lambda batch: self._model.step(batch, differentiate), autograph=False
        )
        self._batches = [_batch(step, [rank]) for step in range(self._steps)]
        self._remaining = iter(self._batches)

    def refill(self, number: int) -> None:
        self._model.reset()
        self._remaining = iter(self._batches)

    def call(self) -> None:
        self._step(next(self._remaining))

    def fault(self) -> str | None:
        if self._rank != 0:
            return None
        reference = _reference(self._steps, self._size)
        return mlp.update_fault(mlp.initial_weights(), self._model.weights(), reference)

    def digest(self) -> str:
        return mlp.digest_of(self._model.weights())


class _Model:
    def __init__(self) -> None:
        self._variables = {
            name: tf.Variable(values, name=name) for name, values in mlp.initial_weights().items()
        }

    def reset(self) -> None:
        for name, values in mlp.initial_weights().items():
            self._variables[name].assign(values)

    def weights(self) -> mlp.Weights:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def step(self, batch: Batch, differentiate: Differentiate) -> None:
        variables = list(self._variables.values())
        gradients = differentiate(lambda: self._loss(batch), variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            # One pass over each tensor, like PyTorch's SGD.
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=mlp.LEARNING_RATE, delta=gradient
            )

    def _loss(self, batch: Batch) -> tf.Tensor:
        features, labels = batch
        for block in range(mlp.BLOCKS):
            hidden = self._linear(f"{block}.up", self._normalise(f"{block}.norm", features))
            features += self._linear(f"{block}.down", tf.nn.gelu(hidden))
        logits = self._linear("head", features)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def _linear(self, name: str, features: tf.Tensor) -> tf.Tensor:
        kernel, bias = self._variables[f"{name}.kernel"], self._variables[f"{name}.bias"]
        return tf.nn.bias_add(tf.matmul(features, kernel), bias)

    def _normalise(self, name: str, features: tf.Tensor) -> tf.Tensor:
        scale, offset = self._variables[f"{name}.scale"], self._variables[f"{name}.offset"]
        mean, variance = tf.nn.moments(features, axes=[1], keepdims=True)
        return (features - mean) * tf.math.rsqrt(variance + _NORM_EPSILON) * scale + offset


def _batch(step: int, ranks: Iterable[int]) -> Batch:
    generators = [np.random.default_rng(mlp.batch_seed(rank, step)) for rank in ranks]
    features = [one.standard_normal((mlp.BATCH, mlp.WIDTH), np.float32) for one in generators]
    labels = [one.integers(mlp.CLASSES, size=mlp.BATCH) for one in generators]
    return tf.constant(np.concatenate(features)), tf.constant(np.concatenate(labels))


@functools.cache
def _reference(steps: int, size: int) -> mlp.Weights:
    model = _Model()
    for step in range(steps):
        model.step(_batch(step, range(size)), local_gradients)
    return model.weights()
