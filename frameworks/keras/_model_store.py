"""Saves, restores and syncs a model's weights and its optimizers' state."""

from typing import Any, Protocol

from adaptrain._objects import gather_by_rank
from adaptrain._runtime import rank
from adaptrain._variables import Array, sync_arrays
from adaptrain.keras._anatomy import (
    innermost,
    optimizers_of,
    shared_variables,
    variables_of,
    weights_of,
)
from adaptrain.keras._building import build, built_for, create_settings, initial_values
from adaptrain.keras._callback import check_keras
from adaptrain.keras._flavour import IS_KERAS_2, keras_of, read, session_in_use, write
from adaptrain.keras._interception import updater_of


class _Owner(Protocol):
    model: Any
    optimizer: Any


class ModelStore:
    """It looks the variables up each time, since an optimizer makes its own in its first step."""

    def __init__(self, owner: _Owner) -> None:
        _check(owner)
        self._owner = owner
        # By the variable's id.
        self._saved: dict[int, tuple[Any, Array]] = {}
        self._saved_optimizers: list[Any] = []

    def session(self) -> Any:
        return session_in_use()

    def save(self) -> None:
        model, optimizers = self._owner.model, self._optimizers()
        variables = weights_of(model) + [one for each in optimizers for one in variables_of(each)]
        # Keras 2 lowers it for an epoch's last batches, and leaves it so after an exception.
        if IS_KERAS_2 and getattr(model, "_steps_per_execution", None) is not None:
            variables.append(model._steps_per_execution)
        self._saved = {id(one): (one, read(one)) for one in variables}
        self._saved_optimizers = optimizers

    def restore(self) -> None:
        for variable, value in self._saved.values():
            write(variable, value)
        for optimizer in self._saved_optimizers:
            if newer := [one for one in variables_of(optimizer) if id(one) not in self._saved]:
                values = initial_values(optimizer, newer, weights_of(self._owner.model))
                for variable, value in zip(newer, values, strict=True):
                    write(variable, value)

    def sync(self, source: int) -> None:
        weights = weights_of(self._owner.model)
        optimizers = self._build_alike(weights, source)
        updaters = [one for one in map(updater_of, optimizers) if one is not None]
        local = [
            weight
            for updater in updaters
            for weight, is_local in zip(
                weights, updater.exchange.which_are_local(weights), strict=True
            )
            if is_local
        ]
        weights, state = shared_variables(weights, optimizers, local)
        values = list(map(read, weights + state))
        sync_arrays(values, source)
        if rank() != source:
            for variable, value in zip(weights + state, values, strict=True):
                write(variable, value)

    def _optimizers(self) -> list[Any]:
        given = self._owner.optimizer
        found = optimizers_of(self._owner.model)
        # The given one comes first, in any LossScaleOptimizer that compile() has put around it.
        wrappers = (one for one in found if innermost(one) is innermost(given))
        first = next(wrappers, given)
        optimizers = [one for one in (first, *found) if one is not None]
        for optimizer in optimizers:
            create_settings(optimizer)
        return list({id(one): one for one in optimizers}.values())

    def _build_alike(self, weights: list[Any], source: int) -> list[Any]:
        """Returns the optimizers that all ranks have, each built if it is on any rank."""
        optimizers = self._optimizers()
        place_of = {id(weight): place for place, weight in enumerate(weights)}
        own = [[place_of.get(id(one)) for one in built_for(each, weights)] for each in optimizers]
        reports = gather_by_rank(lambda: own, "elastic.optimizers")
        in_order = [reports[one] for one in sorted(reports, key=lambda one: one != source)]
        common = optimizers[: min(map(len, in_order))]
        for at, optimizer in enumerate(common):
            places: list[int] = next((report[at] for report in in_order if report[at]), [])
            # Otherwise the comparison of the ranks' variables will say what to do.
            is_possible = all(place in range(len(weights)) for place in places)
            if places and is_possible and not own[at]:
                build(optimizer, [weights[place] for place in places])
        return common


def _check(owner: _Owner) -> None:
    model, optimizer, kind = owner.model, owner.optimizer, type(owner).__name__
    if not hasattr(type(model), "trainable_weights"):
        raise TypeError(f"model is a {type(model).__name__}, but {kind} needs a Keras model.")
    check_keras(model, f"{kind} is a state")
    if optimizer is not None and not (
        keras_of(optimizer) and hasattr(optimizer, "apply_gradients")
    ):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, but {kind} needs one of Keras. For "
            "others, give the variables to TensorFlowState."
        )
    if not (model.built or weights_of(model)):
        raise ValueError(
            f"The model has no weights yet, so {kind} could not give them to other ranks. Call it "
            "on a batch, or call model.build(input_shape), first."
        )
