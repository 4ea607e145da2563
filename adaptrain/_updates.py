"""What a distributed optimizer does between getting a list of gradients and applying it."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from adaptrain._exchange import Accumulator, Exchange, Gradients
from adaptrain._recipe import checked_passes
from adaptrain._reduce_ops import Adasum


class _Prepared(NamedTuple):
    gradients: Gradients
    accumulator: Accumulator | None


class Updater:
    """Reduces gradients once, whether the program gets them from the optimizer or brings its own.

    With `trusts_program`, gradients that it changes after `compute` are taken to be alike on all
    ranks. Otherwise they are averaged again.
    """

    def __init__(
        self, exchange: Exchange, passes: int, averages_passes: bool, trusts_program: bool = False
    ) -> None:
        self.exchange = exchange
        self.passes = checked_passes(passes)
        self._averages_passes = averages_passes
        self._trusts_program = trusts_program
        self._accumulators: dict[tuple[Hashable, ...], Accumulator] = {}
        self._prepared: _Prepared | None = None
        # An optimizer's methods call each other, and those of the optimizer that it wraps.
        self._is_nested = False

    def compute(self, compute: Callable[[], Any]) -> list[tuple[Any, Any]]:
        """`compute` returns pairs of a local gradient and its variable."""
        if self._is_nested:
            return list(compute())
        with self._nested():
            gradients, variables = unzip(compute())
        self._prepared = self._prepare(gradients, variables)
        return list(zip(self._prepared.gradients, variables, strict=True))

    def apply(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[Gradients], Any],
        skip: Callable[[], Any],
        is_reduced: bool = False,
    ) -> Any:
        """Calls `apply` with the gradients to use, or `skip` if more passes are to come."""
        gradients = list(gradients)
        if self._is_nested:
            return apply(gradients)
        prepared = self._prepared
        if not self._trusts_program:
            self._prepared = None
        if prepared is not None:
            may_differ = not (self._trusts_program or _are_same(gradients, prepared.gradients))
        elif is_reduced and self.passes == 1:
            prepared, may_differ = _Prepared(gradients, None), True
        else:
            prepared, may_differ = self._prepare(gradients, variables), False
            gradients = prepared.gradients

        def step() -> Any:
            if self.exchange.recipe.op == Adasum:
                return self.exchange.combine_steps(variables, lambda: apply(gradients))
            return apply(self.exchange.reconcile(gradients, variables) if may_differ else gradients)

        with self._nested():
            if prepared.accumulator is None:
                return step()
            return prepared.accumulator.branch(gradients, step, skip)

    def _prepare(self, gradients: Gradients, variables: Sequence[Any]) -> _Prepared:
        def reduce(local: Gradients) -> Gradients:
            is_adasum = self.exchange.recipe.op == Adasum
            return local if is_adasum else self.exchange.reduce(local, variables)

        if self.passes == 1:
            return _Prepared(reduce(gradients), None)
        key = tuple(map(self.exchange.key, variables))
        if key not in self._accumulators:
            self._accumulators[key] = self.exchange.accumulator(
                variables, self.passes, self._averages_passes
            )
        return _Prepared(self._accumulators[key].add(gradients, reduce), self._accumulators[key])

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


def _are_same(first: Gradients, second: Gradients) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
