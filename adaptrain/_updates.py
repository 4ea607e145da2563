"""What a distributed optimizer does between getting a list of gradients and applying it."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from adaptrain._exchange import Accumulator, Exchange, Gradients, holds_maximum, picked, replaced
from adaptrain._recipe import checked_passes
from adaptrain._reduce_ops import Adasum

_all_accumulators: weakref.WeakSet[Accumulator] = weakref.WeakSet()


def drop_passes(session: Any) -> None:
    """Has all optimizers forget the backward passes that they have summed, but not applied."""
    for accumulator in list(_all_accumulators):
        accumulator.clear(session)


class _Computed(NamedTuple):
    """One variable's gradient, as the optimizer gave it to the program."""

    gradient: Any
    accumulator: Accumulator | None
    graph: object


class Updater:
    """Reduces gradients once, whether the program gets them from the optimizer or brings its own.

    Those that it has changed since `compute` are averaged again. With `trusts_graph`, that is left
    out for gradients that a graph derives from the computed ones.
    """

    def __init__(
        self, exchange: Exchange, passes: int, averages_passes: bool, trusts_graph: bool = False
    ) -> None:
        self.exchange = exchange
        self.passes = checked_passes(passes)
        self._averages_passes = averages_passes
        self._trusts_graph = trusts_graph
        self._accumulators: dict[tuple[Hashable, ...], Accumulator] = {}
        # With the variables, whose ids are the keys.
        self._computed: dict[Hashable, tuple[Any, _Computed]] = {}
        # An optimizer's methods call each other, and those of the optimizer that it wraps.
        self._is_nested = False

    def compute(self, compute: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """`compute` returns pairs of a local gradient and its variable."""
        if self._is_nested:
            return list(compute())
        with self._nested():
            gradients, variables = unzip(compute())
        gradients, accumulator = self._prepare(gradients, variables, lambda: None)
        graph = self.exchange.graph()
        for gradient, variable in zip(gradients, variables, strict=True):
            record = _Computed(gradient, accumulator, graph)
            self._computed[self.exchange.key(variable)] = variable, record
        return list(zip(gradients, variables, strict=True))

    def apply(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[Gradients], Any],
        skip: Callable[[], Any],
        is_reduced: bool = False,
        loss_scale: Callable[[], Any] = lambda: None,
    ) -> Any:
        """Calls `apply` with the gradients to use, or `skip` if more passes are to come.

        `loss_scale` gives the gradients' factor if `apply` skips those that are not finite.
        """
        gradients = list(gradients)
        if self._is_nested:
            return apply(gradients)
        if len(gradients) != len(variables):
            raise ValueError(
                f"There are {len(gradients)} gradients for {len(variables)} variables."
            )
        is_reduced = self._accept(gradients, variables, is_reduced)
        records = self._take_records(variables)
        accumulators = {record.accumulator for record in records.values()}
        doubtful = self._changed(gradients, records)
        own = [place for place in range(len(variables)) if place not in records]
        if is_reduced and self.passes == 1:
            doubtful = sorted(doubtful + own)
        elif own:
            prepared, accumulator = self._prepare(
                picked(own, gradients), picked(own, variables), loss_scale
            )
            gradients = replaced(gradients, own, prepared)
            accumulators.add(accumulator)
        if len(accumulators) > 1:
            raise ValueError(
                "With backward_passes_per_step, the gradients that are applied together must all "
                "come from one call of compute_gradients, or none of them."
            )

        def step() -> Any:
            if self.exchange.recipe.op == Adasum:
                return self.exchange.combine_steps(variables, lambda: apply(gradients))
            alike = self.exchange.reconcile(
                picked(doubtful, gradients), picked(doubtful, variables)
            )
            return apply(replaced(gradients, doubtful, alike))

        with self._nested():
            accumulator = next(iter(accumulators), None)
            return step() if accumulator is None else accumulator.branch(gradients, step, skip)

    def holds_passes(self) -> bool:
        return any(one.holds_passes() for one in self._accumulators.values())

    def _accept(self, gradients: Gradients, variables: Sequence[Any], is_reduced: bool) -> bool:
        """Whether to believe the program that it has reduced them."""
        return is_reduced

    def _reduce(
        self, gradients: Gradients, variables: Sequence[Any], loss_scale: Callable[[], Any]
    ) -> Gradients:
        is_adasum = self.exchange.recipe.op == Adasum
        return gradients if is_adasum else self.exchange.reduce(gradients, variables)

    def _take_records(self, variables: Sequence[Any]) -> dict[int, _Computed]:
        """By the variable's place."""
        keys = list(map(self.exchange.key, variables))
        records = {
            at: self._computed[key][1] for at, key in enumerate(keys) if key in self._computed
        }
        graph = self.exchange.graph()
        # What another graph computes, or a session's, arrives again with no call of `compute`.
        if graph is None or not self._trusts_graph:
            for place, record in records.items():
                if record.graph is graph:
                    self._computed.pop(keys[place], None)
        return records

    def _changed(self, gradients: Gradients, records: dict[int, _Computed]) -> list[int]:
        changed = [at for at, record in records.items() if gradients[at] is not record.gradient]
        if not (changed and self._trusts_graph):
            return changed
        computed = [record.gradient for record in records.values()]
        derived = self.exchange.which_derive_from(computed, picked(changed, gradients))
        return [place for place, is_derived in zip(changed, derived, strict=True) if not is_derived]

    def _prepare(
        self, gradients: Gradients, variables: Sequence[Any], loss_scale: Callable[[], Any]
    ) -> tuple[Gradients, Accumulator | None]:
        def reduce(local: Gradients) -> Gradients:
            return self._reduce(local, variables, loss_scale)

        if self.passes == 1:
            return reduce(gradients), None
        if any(map(holds_maximum, variables)):
            raise ValueError(
                "backward_passes_per_step cannot sum the state of float8 layers. Give the "
                "optimizer gradient_accumulation_steps instead."
            )
        key = tuple(map(self.exchange.key, variables))
        if key not in self._accumulators:
            self._accumulators[key] = self.exchange.accumulator(
                variables, self.passes, self._averages_passes
            )
            _all_accumulators.add(self._accumulators[key])
        return self._accumulators[key].add(gradients, reduce), self._accumulators[key]

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._is_nested = True
        try:
            yield
        finally:
            self._is_nested = False


def unzip(gradients_and_variables: Any) -> tuple[Gradients, list[Any]]:
    pairs = list(gradients_and_variables)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]
