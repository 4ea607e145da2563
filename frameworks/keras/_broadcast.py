"""Starts all ranks' models and optimizers alike."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from adaptrain._arrays import arrays
from adaptrain._native import BROADCAST
from adaptrain._objects import broadcast_object, gather_objects
from adaptrain._process_sets import global_process_set
from adaptrain._runtime import rank, size
from adaptrain._treatments import make_treatment
from adaptrain.keras._anatomy import innermost, slots_of, variables_of
from adaptrain.keras._callback import Callback
from adaptrain.keras._flavour import keras, keras_of, read, write
from adaptrain.keras._interception import updater_of

_NAME = "keras.variables"


class BroadcastGlobalVariablesCallback(Callback):
    """Overwrites the weights and the optimizers' state with the root's, once.

    What exists on all ranks is sent before the first batch, and everything after it.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.broadcast_done = False
        self._local_variables = list(() if local_variables is None else local_variables)

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable, and the optimizers' state for it, as it is on each rank."""
        self._local_variables.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        self._warn_unless_distributed()
        if self.broadcast_done:
            return
        # Only the root may have loaded a checkpoint, and so have built its model or optimizer.
        self._build_optimizer_as_root_has()
        parts = self._parts()
        counts = gather_objects(lambda: list(map(len, parts)), f"{_NAME}.counts")
        for variables, ranks_counts in zip(parts, zip(*counts, strict=True), strict=True):
            if len(set(ranks_counts)) == 1:
                self._broadcast(variables)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            weights, state = self._parts()
            self._broadcast(weights + state)
            self.broadcast_done = True

    def _build_optimizer_as_root_has(self) -> None:
        """Or ranks could average gradients that have different loss scales."""
        optimizer = getattr(self.model, "optimizer", None)
        is_built = getattr(optimizer, "built", None)  # Only Keras 3 has it.
        root_has = broadcast_object(is_built, self.root_rank, f"{_NAME}.built")
        if root_has and optimizer is not None and is_built is False and self.model.built:
            optimizer.build(self.model.trainable_variables)

    def _parts(self) -> tuple[list[Any], list[Any]]:
        model = self.model
        optimizers = _optimizers_of(model)
        local = self._local_variables
        slots = [slot for one in optimizers for var in local for slot in slots_of(one, var)]
        excluded = set(map(id, (*local, *slots)))
        state = [variable for one in optimizers for variable in variables_of(one)]
        return (
            [one for one in _weights_of(model) if id(one) not in excluded],
            [one for one in state if id(one) not in excluded],
        )

    def _broadcast(self, variables: list[Any]) -> None:
        if not variables:
            return
        treatment = make_treatment(BROADCAST, _NAME, global_process_set, root_rank=self.root_rank)
        values = list(map(read, variables))
        arrays._update_group(values, _NAME, treatment, global_process_set)
        if rank() != self.root_rank:
            for variable, value in zip(variables, values, strict=True):
                write(variable, value)

    def _warn_unless_distributed(self) -> None:
        has_plain_step = getattr(type(self.model), "train_step", None) is keras.Model.train_step
        optimizer = self.model.optimizer
        members = getattr(innermost(optimizer), "optimizers", ())  # Of a MultiOptimizer.
        is_plain = keras_of(optimizer) and not any(map(updater_of, (optimizer, *members)))
        if size() > 1 and has_plain_step and is_plain:
            warnings.warn(
                "The model's optimizer is not distributed, so each rank will train alone. Compile "
                "it with hvd.DistributedOptimizer(optimizer), or load it with hvd.load_model.",
                RuntimeWarning,
                stacklevel=1,
            )


def _optimizers_of(model: Any) -> list[Any]:
    """A model with a train_step of its own may have several, in lists and dicts too."""
    found = [getattr(model, "optimizer", None)]
    for name in sorted(vars(model)):
        held = vars(model)[name]
        members = held.values() if isinstance(held, Mapping) else held
        found += members if isinstance(held, Mapping | list | tuple) else [held]
    optimizers = (one for one in found if hasattr(type(one), "apply_gradients") and keras_of(one))
    return list({id(one): one for one in optimizers}.values())


def _weights_of(model: Any) -> list[Any]:
    try:
        # Not `variables`, which has the seeds that give each rank its own dropout.
        weights = model.weights
    except ValueError:  # Keras 2 refuses for some models that are not built.
        return []
    # Keras 2 lists its vocabularies too.
    return [one for one in weights if hasattr(one, "assign") and one.dtype != "string"]
