"""Sums the gradients of several backward passes in variables, so that graphs can do it too."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from adaptrain._exchange import Form, Gradients
from adaptrain.tensorflow._graphs import hidden_variable, in_session, once
from adaptrain.tensorflow._sparse import as_dense


class _Sum:
    """One variable's gradients. Sparse ones stay so, since some optimizers skip other rows."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self._total = hidden_variable(variable.shape, tf.as_dtype(variable.dtype).base_dtype)
        self._row_uses = hidden_variable(variable.shape[:1], tf.int32)

    def plus(self, gradient: Any, form: Form) -> list[Any]:
        """The state after this gradient, for a sum of that form."""
        total = _value_of(self._total) + as_dense(gradient, self._variable)
        if form == Form.DENSE:
            return [total]
        uses = _value_of(self._row_uses)
        if gradient is not None:
            rows = gradient.indices
            uses += tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.int32), rows, uses.shape[0])
        return [total, uses]

    def store(self, state: list[Any]) -> list[Any]:
        return [self._total.assign(state[0]), *(self._row_uses.assign(one) for one in state[1:])]

    def variables(self) -> list[Any]:
        return [self._total, self._row_uses]


class VariableAccumulator:
    def __init__(
        self, variables: Sequence[Any], passes: int, averages: bool, form_of: Callable[[Any], Form]
    ) -> None:
        self._variables = list(variables)
        self._passes, self._averages, self._form_of = passes, averages, form_of
        self._count = hidden_variable([], tf.int64)
        # These two are by a variable's place. Once there is a graph, the forms are final.
        self._sums: dict[int, _Sum] = {}
        self._forms: dict[int, Form] = {}
        self._was_traced = False
        self._is_in_session = in_session()

    def add(self, gradients: Gradients, finish: Callable[[Gradients], Gradients]) -> Gradients:
        self._note_forms(gradients)
        with once(gradients):
            count = (_value_of(self._count) + 1) % self._passes
        sums = self._sums
        states = {at: sums[at].plus(gradients[at], form) for at, form in self._forms.items()}

        def complete() -> dict[int, Any]:
            if not self._was_traced:
                self._forms.clear()
            with once([_zero(sums[place].variables()) for place in states]):
                totals = _as_gradients(states, self._passes if self._averages else 1)
            finished = finish(self._spread(totals))
            return {place: one for place, one in enumerate(finished) if one is not None}

        def store() -> dict[int, Any]:
            with once([sums[place].store(state) for place, state in states.items()]):
                return _as_gradients(states, 1)

        with once([states, self._count.assign(count)]):
            is_due = tf.equal(count, 0)
        return self._spread(tf.cond(is_due, complete, store))

    def branch(self, after: Gradients, due: Callable[[], Any], early: Callable[[], Any]) -> Any:
        with once(after):
            is_due = tf.equal(_value_of(self._count), 0)
        if tf.executing_eagerly():
            return due() if is_due else early()

        def as_op(action: Callable[[], Any]) -> Any:
            with once(action()):
                return tf.no_op()

        return tf.cond(is_due, lambda: as_op(due), lambda: as_op(early))

    def holds_passes(self) -> bool:
        return not self._is_in_session and bool(self._count.numpy())

    def clear(self, session: Any) -> None:
        totals = (one for total in self._sums.values() for one in total.variables())
        variables = [self._count, *totals]
        if not self._is_in_session:
            with tf.__internal__.eager_context.eager_mode():  # A session's graph may be current.
                _zero(variables)
            if not self._was_traced:
                self._forms.clear()
        elif (session := session or tf.compat.v1.get_default_session()) is not None:
            session.run([one.initializer for one in variables if one.graph is session.graph])

    def _note_forms(self, gradients: Gradients) -> None:
        forms = enumerate(map(self._form_of, gradients))
        raised = {place: form for place, form in forms if form > self._forms.get(place, Form.NONE)}
        if raised and self._was_traced:
            raise ValueError(
                f"{self._variables[min(raised)].name} has a gradient, but had none or a sparse one "
                "when the step was traced before, so that graph would not apply it. With "
                "backward_passes_per_step, pass unconnected_gradients='zero' to the tape's "
                "gradient(), and sparse_as_dense=True to the optimizer."
            )
        self._was_traced |= not tf.executing_eagerly()
        self._forms.update(raised)
        for place in raised.keys() - self._sums.keys():
            self._sums[place] = _Sum(self._variables[place])

    def _spread(self, by_place: dict[int, Any]) -> Gradients:
        return [by_place.get(place) for place in range(len(self._variables))]


def _as_gradients(states: dict[int, list[Any]], divisor: int) -> dict[int, Any]:
    def gradient(total: Any, row_uses: Any = None) -> Any:
        if row_uses is None:
            return tf.identity(total) if divisor == 1 else total / divisor
        rows = tf.where(row_uses > 0)[:, 0]
        return tf.IndexedSlices(tf.gather(total, rows) / divisor, rows, tf.shape(total))

    return {place: gradient(*state) for place, state in states.items()}


def _zero(variables: list[Any]) -> list[Any]:
    return [one.assign(tf.zeros(one.shape, one.dtype)) for one in variables]


def _value_of(variable: Any) -> Any:
    if not in_session():
        return variable.read_value()
    # No initialiser of the program's knows of it.
    return tf.cond(
        variable.is_initialized(),
        variable.read_value,
        lambda: tf.zeros(variable.shape, variable.dtype),
    )
