"""Which Keras the program uses, and on which backend."""

import importlib
import os
import sys
from typing import Any

import numpy as np

# The switch that tf.keras follows.
IS_KERAS_2 = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")

keras: Any = importlib.import_module("tf_keras" if IS_KERAS_2 else "keras")
IS_KERAS_2 = IS_KERAS_2 or not hasattr(keras, "ops")
BACKEND = "tensorflow" if IS_KERAS_2 else keras.backend.backend()

if BACKEND not in ("tensorflow", "torch"):
    raise ImportError(
        f"adaptrain cannot reduce the gradients of Keras's {BACKEND} backend. Set "
        "KERAS_BACKEND=tensorflow or KERAS_BACKEND=torch before Keras is imported."
    )


def keras_of(thing: Any) -> Any:
    """The Keras that a model or optimizer belongs to, or None. A program may have both."""
    for library in (keras, sys.modules.get("tf_keras"), sys.modules.get("keras")):
        if library is None:
            continue
        kinds = [library.Model, library.optimizers.Optimizer]
        if not hasattr(library, "ops"):
            kinds.append(library.optimizers.legacy.Optimizer)
        if isinstance(thing, tuple(kinds)):
            return library
    return None


def read(variable: Any) -> np.ndarray[Any, Any]:
    """A copy of its value."""
    if BACKEND == "tensorflow" and hasattr(variable, "numpy") and not runs_in_session():
        return np.asarray(variable.numpy())  # That is one copy, where Keras would make more.
    get = keras.backend.get_value if IS_KERAS_2 else keras.ops.convert_to_numpy
    return np.array(get(variable))


def write(variable: Any, value: Any) -> None:
    if IS_KERAS_2:
        keras.backend.set_value(variable, value)
    else:
        variable.assign(value)


def scale(variable: Any, factor: float) -> None:
    """Without a copy to NumPy, unless the variable is a session's."""
    write(variable, (read(variable) if runs_in_session() else variable) * factor)


def runs_in_session() -> bool:
    return (
        IS_KERAS_2 and not sys.modules["tensorflow"].compat.v1.executing_eagerly_outside_functions()
    )


def session_in_use() -> Any:
    """That of tf.compat.v1 in which Keras 2 runs, or None."""
    if not runs_in_session():
        return None
    from tf_keras.src.backend import get_session

    return get_session()
