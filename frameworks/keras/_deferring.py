"""The straggler policy for Keras's optimizers, which reduce only when they apply."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from adaptrain._deferral import Deferral
from adaptrain._exchange import Gradients, holds_maximum
from adaptrain._flat import Slot
from adaptrain._process_sets import members
from adaptrain._regrouping import is_waiting
from adaptrain._runtime import at_shutdown, session
from adaptrain._updates import Updater
from adaptrain.keras._backend import BackendCarrier, BackendExchange

# By the ranks of a process set. They count at the first step, since one rank alone may make a
# copy of an optimizer, or trace it. They start again with the engine, as a newcomer's do.
_numbers: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)


class _Given(NamedTuple):
    """A gradient that the program got from the optimizer."""

    variable: Any  # Its id is the key.
    gradient: Any
    graph: object


class DeferringUpdater(Updater):
    def __init__(self, exchange: BackendExchange, passes: int, averages_passes: bool) -> None:
        super().__init__(exchange, passes, averages_passes)
        self._carrier = BackendCarrier(exchange.recipe)
        # A late gradient can only join a step for the same variables. By the variables' keys.
        self._deferrals: dict[tuple[Hashable, ...], tuple[Sequence[Any], Deferral]] = {}
        self._given: dict[Hashable, _Given] = {}
        self._session: object = None

    def compute(self, compute: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """The gradients stay local, since not all that are computed are applied."""
        if self._is_nested:
            return list(compute())
        with self._nested():
            pairs = list(compute())
        graph = self.exchange.graph()
        for gradient, variable in pairs:
            self._given[self.exchange.key(variable)] = _Given(variable, gradient, graph)
        return pairs

    def flush(self, apply: Callable[[list[tuple[Any, Any]]], Any]) -> None:
        if self.exchange.graph() is not None:
            raise RuntimeError("optimizer.flush() must be called outside of tf.function.")
        for variables, deferral in () if is_waiting() else self._present_deferrals().values():
            if (totals := self._carrier.flush(deferral)) is not None:
                pairs = zip(totals, variables, strict=True)
                with self._nested():
                    apply([(total, variable) for total, variable in pairs if total is not None])

    def _accept(self, gradients: Gradients, variables: Sequence[Any], is_reduced: bool) -> bool:
        for gradient, variable in zip(gradients, variables, strict=True):
            given = self._given.pop(self.exchange.key(variable), None)
            if given is None or given.graph is not self.exchange.graph():
                is_too_early = is_reduced
            else:
                is_too_early = gradient is not given.gradient
            if is_too_early:
                raise ValueError(
                    "With defer_stragglers, gradients are reduced only when they are applied, so "
                    "these were changed, or marked as aggregated, too early. Give the optimizer "
                    "clipnorm, clipvalue or global_clipnorm, and this rank's own gradients."
                )
        return False

    def _reduce(
        self, gradients: Gradients, variables: Sequence[Any], loss_scale: Callable[[], Any]
    ) -> Gradients:
        def send(own: Gradients, shared: Sequence[Any]) -> Gradients:
            if any(map(holds_maximum, shared)):
                raise ValueError("defer_stragglers cannot reduce the state of float8 layers.")
            keys = tuple(map(self.exchange.key, shared))
            slots = [
                Slot(key, place, tuple(variable.shape), self._carrier.dtype_of(variable))
                for place, (key, variable) in enumerate(zip(keys, shared, strict=True))
            ]

            def reduce(values: Gradients, scale: float | None) -> Gradients:
                if is_waiting():  # A step that a newcomer takes before elastic.run has no partner.
                    return values
                return self._deferral_for(keys, shared).reduce(slots, values, scale)

            return self._carrier.run(reduce, own, shared, loss_scale())

        return self.exchange.reduce(gradients, variables, send)

    def _present_deferrals(self) -> dict[tuple[Hashable, ...], tuple[Sequence[Any], Deferral]]:
        if self._session is not session():
            self._session, self._deferrals = session(), {}
        return self._deferrals

    def _deferral_for(self, keys: tuple[Hashable, ...], variables: Sequence[Any]) -> Deferral:
        if keys not in self._present_deferrals():
            if not _numbers:
                at_shutdown(_numbers.clear)
            recipe, memory = self._carrier.recipe, self._carrier.memory
            number = next(_numbers[tuple(members(recipe.process_set))])
            self._deferrals[keys] = variables, Deferral(f"gradients.late.{number}", recipe, memory)
        return self._deferrals[keys][1]
