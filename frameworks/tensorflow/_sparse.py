"""IndexedSlices, which are reduced by gathering their rows."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from adaptrain._native import ALLGATHER
from adaptrain._reduce_ops import Average, Sum
from adaptrain.tensorflow._calls import Call, Question, ask


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.IndexedSlices)


def as_dense(gradient: Any, variable: Any) -> Any:
    """With zeros for None."""
    if gradient is None:
        return tf.zeros_like(variable)
    if not is_sparse(gradient):
        return tf.convert_to_tensor(gradient)
    # tf.convert_to_tensor would warn of the memory, and needs a dense_shape.
    rows = variable.shape[0] if variable.shape[0] is not None else tf.shape(variable)[0]
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)


def check_sparse_reduction(op: int, prescale: float = 1.0, postscale: float = 1.0) -> None:
    if op not in (Average, Sum) or prescale != 1 or postscale != 1:
        raise NotImplementedError(
            "IndexedSlices can be reduced only with Average or Sum, and without scale factors. "
            "Make them dense with tf.convert_to_tensor, or pass sparse_as_dense=True."
        )


def divide_by_size(tensor: Any, process_set_id: int) -> Any:
    if is_sparse(tensor):
        values = divide_by_size(tensor.values, process_set_id)
        return tf.IndexedSlices(values, tensor.indices, tensor.dense_shape)
    size = tf.cast(ask(Question.SIZE, process_set_id), tensor.dtype)
    return tf.truncatediv(tensor, size) if tensor.dtype.is_integer else tensor / size


def reduce_sparse(tensors: Sequence[Any], name: str, op: int, process_set_id: int) -> list[Any]:
    # One dtype, since ranks may have made their indices in different ways.
    parts = [part for one in tensors for part in (one.values, tf.cast(one.indices, tf.int64))]
    gathered, _ = Call(ALLGATHER, name, process_set_id, with_joined=True).run(parts)
    sums = [
        tf.IndexedSlices(values, tf.cast(indices, own.indices.dtype), own.dense_shape)
        for own, values, indices in zip(tensors, gathered[::2], gathered[1::2], strict=True)
    ]
    return sums if op == Sum else [divide_by_size(one, process_set_id) for one in sums]
