"""Sums the gradients of several backward passes in variables, so that graphs can do it too."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from adaptrain._exchange import Gradients
from adaptrain.tensorflow._graphs import hidden_variable, in_session, once
from adaptrain.tensorflow._sparse import as_dense


class VariableAccumulator:
    def __init__(self, variables: Sequence[Any], passes: int, averages: bool) -> None:
        self._variables = list(variables)
        self._passes, self._averages = passes, averages
        self._count = hidden_variable([], tf.int64)
        # By a variable's place.
        self._sums: dict[int, Any] = {}
        self._in_use: set[int] = set()
        self._was_traced = False

    def add(self, gradients: Gradients, finish: Callable[[Gradients], Gradients]) -> Gradients:
        places = self._places_with(gradients)
        with once(gradients):
            count = (_value_of(self._count) + 1) % self._passes
        is_due = tf.equal(count, 0)
        totals = [
            _value_of(self._sums[place]) + as_dense(gradients[place], self._variables[place])
            for place in places
        ]

        def complete() -> list[Any]:
            divisor = self._passes if self._averages else 1
            finished = finish(self._spread(places, [total / divisor for total in totals]))
            if tf.executing_eagerly():  # Other ranks may have had more gradients.
                places[:] = [place for place, one in enumerate(finished) if one is not None]
            with once([one.assign(tf.zeros(one.shape, one.dtype)) for one in self._sums.values()]):
                return [tf.identity(finished[place]) for place in places]

        def store() -> list[Any]:
            pairs = zip(places, totals, strict=True)
            with once([self._sums[place].assign(total) for place, total in pairs]):
                return list(map(tf.identity, totals))

        with once([totals, self._count.assign(count)]):
            results = tf.cond(tf.identity(is_due), complete, store, strict=True)
        if tf.executing_eagerly() and is_due and not self._was_traced:
            self._in_use.clear()
        return self._spread(places, results)

    def branch(self, after: Gradients, due: Callable[[], Any], early: Callable[[], Any]) -> Any:
        with once(after):
            is_due = tf.equal(_value_of(self._count), 0)
        if tf.executing_eagerly():
            return due() if is_due else early()

        def as_op(action: Callable[[], Any]) -> Any:
            with once(action()):
                return tf.no_op()

        return tf.cond(is_due, lambda: as_op(due), lambda: as_op(early))

    def _places_with(self, gradients: Gradients) -> list[int]:
        """Of the variables that have had a gradient in this step."""
        new = {place for place, one in enumerate(gradients) if one is not None} - self._in_use
        if new and self._was_traced:
            raise ValueError(
                f"{self._variables[min(new)].name} has a gradient, but had none when the step was "
                "traced before, so that graph would not apply it. With backward_passes_per_step, "
                "pass unconnected_gradients='zero' to the tape's gradient()."
            )
        self._was_traced |= not tf.executing_eagerly()
        for place in new - self._sums.keys():
            variable = self._variables[place]
            self._sums[place] = hidden_variable(
                variable.shape, tf.as_dtype(variable.dtype).base_dtype
            )
        self._in_use |= new
        return sorted(self._in_use)

    def _spread(self, places: list[int], values: list[Any]) -> Gradients:
        by_place = dict(zip(places, values, strict=True))
        return [by_place.get(place) for place in range(len(self._variables))]


def _value_of(variable: Any) -> Any:
    if not in_session():
        return variable.read_value()
    # No initialiser of the program's knows of it.
    return tf.cond(
        variable.is_initialized(),
        variable.read_value,
        lambda: tf.zeros(variable.shape, variable.dtype),
    )
