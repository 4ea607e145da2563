"""Small tools for code that runs both eagerly and in graphs."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph out of the function and of all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def is_compiling() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_session() -> bool:
    """Whether the outermost graph is one for a tf.compat.v1 session."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def once(results: Any) -> contextlib.AbstractContextManager[Any]:
    """Ops that are made within it wait for the ops and tensors in a nested structure."""
    parts = [
        one.values if isinstance(one, tf.IndexedSlices) else one for one in tf.nest.flatten(results)
    ]
    awaited = [one for one in parts if isinstance(one, tf.Operation) or tf.is_tensor(one)]
    return tf.control_dependencies(awaited)  # type: ignore[no-any-return]


def descendants(tensors: list[Any]) -> dict[int, Any]:
    """By id: these tensors of a graph, and all that are computed from their values."""
    reached: dict[int, Any] = {}
    waiting = [one for one in tensors if tf.is_symbolic_tensor(one)]
    while waiting:
        if id(tensor := waiting.pop()) not in reached:
            reached[id(tensor)] = tensor
            waiting += [output for op in tensor.consumers() for output in op.outputs]
    return reached


def hidden_variable(shape: Any, dtype: Any) -> Any:
    """Zeros that no layer, collection, tape or tf.function takes for a variable of the program."""
    with tf.init_scope(), tf.name_scope("adaptrain"):
        return ResourceVariable(lambda: tf.zeros(shape, dtype), trainable=False, collections=[])
