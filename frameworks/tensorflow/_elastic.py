"""Elastic states of TensorFlow's variables, and which of its errors lead to a reset."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.impl.api import StagingError

from adaptrain import _variable_state
from adaptrain._runtime import rank
from adaptrain._variable_state import Function, VariableState
from adaptrain._variables import Array, sync_arrays
from adaptrain.tensorflow._exchange import backend_variable
from adaptrain.tensorflow._graphs import in_session

# How the ops word it, and how TensorFlow words Python's exception in a py_function or a trace.
_MARK = "HorovodInternalError: "


def run(func: Function) -> Function:
    """Decorates a function whose first argument is a state, so that it outlives lost ranks.

    The state is synced from rank 0 before the function is called. When a rank is lost, the others
    regroup, go back to their last commit and call it again. When hosts come or go, they do the
    same at a commit, without going back.
    """
    return _variable_state.run(func, _stands_for_a_lost_rank)


def _stands_for_a_lost_rank(error: Exception) -> bool:
    # Not by its class alone: an input pipeline's exceptions are UnknownErrors too.
    if not (isinstance(error, tf.errors.OpError | StagingError) and _MARK in str(error)):
        return False
    # Asynchronous execution would repeat the error for every later op.
    tf.experimental.async_clear_error()
    return True


class TensorFlowState(VariableState):
    """A state of variables, and of picklable values. Each keyword argument becomes an attribute.

    In a tf.compat.v1 graph, the defaults are its global variables and the default session.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        if session is None and in_session():
            session = tf.compat.v1.get_default_session()
            if session is None:
                raise ValueError("In a tf.compat.v1 graph, TensorFlowState needs a session.")
        if variables is None:
            key = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES
            variables = [] if session is None else session.graph.get_collection(key)
        self.variables = [variables] if hasattr(variables, "assign") else list(variables)
        if wrong := [one for one in self.variables if not hasattr(one, "assign")]:
            raise TypeError(f"variables holds a {type(wrong[0]).__name__}, which is no variable.")
        self.session = session
        super().__init__(_Variables(self), kwargs)


class _Variables:
    def __init__(self, state: TensorFlowState) -> None:
        self._state = state
        self._saved: tuple[list[Any], list[Array]] = [], []

    def session(self) -> Any:
        return self._state.session

    def save(self) -> None:
        self._saved = self._read()

    def restore(self) -> None:
        self._write(*self._saved)

    def sync(self, source: int) -> None:
        variables, values = self._read()
        sync_arrays(values, source)
        if rank() != source:
            self._write(variables, values)

    def _read(self) -> tuple[list[Any], list[Array]]:
        variables = list(map(backend_variable, self._state.variables))
        if self.session() is None:
            values = [one.numpy() for one in variables]
        else:
            # A session's results may share the variables' memory.
            values = [
                one.copy() if isinstance(one, np.ndarray) else one
                for one in self.session().run(variables)
            ]
        dtypes = (one.dtype.base_dtype.as_numpy_dtype for one in variables)
        return variables, list(map(np.asarray, values, dtypes))

    def _write(self, variables: list[Any], values: list[Array]) -> None:
        if self.session() is None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        elif variables:
            # The graph may be final, so these ops must do. They may keep the memory that is fed.
            assignments = [one.initializer for one in variables]
            fed = zip(assignments, values, strict=True)
            self.session().run(assignments, {op.inputs[1]: value.copy() for op, value in fed})


class TensorFlowKerasState(VariableState):
    """A state of a Keras model, its optimizer and picklable values. `backend` has no effect."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any):
        # It imports this package.
        from adaptrain.keras._model_store import ModelStore

        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        super().__init__(ModelStore(self), kwargs)
