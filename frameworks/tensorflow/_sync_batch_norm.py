"""Batch normalisation over the batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from adaptrain._native import ALLREDUCE
from adaptrain._reduce_ops import Sum
from adaptrain.tensorflow._calls import Call
from adaptrain.tensorflow._graphs import unconverted

_IS_KERAS_3 = hasattr(tf.keras, "ops")


class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """Like Keras's BatchNormalization on the concatenation of all ranks' inputs.

    In training all ranks must run it, forward and backward, even with an empty batch. Otherwise it
    does not communicate.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization cannot be fused. Pass fused=False.")
        if not _IS_KERAS_3:
            kwargs["fused"] = False
        elif tf.keras.backend.backend() != "tensorflow":
            raise RuntimeError("SyncBatchNormalization needs KERAS_BACKEND=tensorflow.")
        super().__init__(**kwargs)

    if _IS_KERAS_3:

        def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
            return _moments_of_all_ranks(inputs, self._reduction_axes, False, mask)

    else:

        def _calculate_mean_and_var(
            self, inputs: Any, reduction_axes: Sequence[int], keep_dims: bool, mask: Any = None
        ) -> tuple[Any, Any]:
            return _moments_of_all_ranks(inputs, reduction_axes, keep_dims, mask)


tf.keras.utils.register_keras_serializable("adaptrain")(SyncBatchNormalization)


@unconverted
def _moments_of_all_ranks(
    inputs: Any, axes: Sequence[int], keeps_axes: bool, mask: Any
) -> tuple[Any, Any]:
    def total(values: Any) -> Any:
        if mask is not None:
            values = tf.where(tf.cast(mask, tf.bool)[..., None], values, tf.zeros_like(values))
        return tf.reduce_sum(values, axes, keepdims=True)

    values = inputs if inputs.dtype == tf.float64 else tf.cast(inputs, tf.float32)
    if mask is None:
        rows = tf.reduce_prod(tf.gather(tf.shape(values, tf.int64), axes))
    else:
        rows = total(tf.ones_like(values, tf.int64))
    # Squares about this rank's own mean lose nothing to a large mean. The result does not depend
    # on that shift, so it needs no gradient.
    shift = tf.stop_gradient(total(values) / tf.cast(tf.maximum(rows, 1), values.dtype))
    centred = values - shift
    count, shift, sums, squares = (
        tf.cast(one, tf.float64) for one in (rows, shift, total(centred), total(centred * centred))
    )
    own = [
        tf.broadcast_to(count, tf.shape(shift)),
        sums + count * shift,
        squares + (2 * sums + count * shift) * shift,
    ]
    (reduced,), _ = Call(ALLREDUCE, "sync_batch_norm", op=Sum).run([tf.stack(own)])
    mean, mean_square = tf.unstack(reduced[1:] / tf.maximum(reduced[0], 1), 2)
    moments = mean, tf.maximum(mean_square - mean * mean, 0)
    mean, variance = (tf.cast(one, inputs.dtype) for one in moments)
    return (mean, variance) if keeps_axes else (tf.squeeze(mean, axes), tf.squeeze(variance, axes))
