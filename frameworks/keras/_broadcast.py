"""Starts all ranks' models and optimizers alike."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from adaptrain._objects import gather_by_rank, gather_objects
from adaptrain._runtime import mode, rank, size
from adaptrain._variables import broadcast_arrays, from_root_or_heir
from adaptrain.keras._anatomy import innermost, optimizers_of, shared_variables, weights_of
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
        if mode() == "elastic":
            # A newcomer's callback has not run, and the others' may have been cut short.
            reports = gather_objects(lambda: self.broadcast_done, f"{_NAME}.done")
            self.broadcast_done = all(reports)
        if not self.broadcast_done:
            self._from_root(self._send_what_all_have)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            weights, state = self._parts()
            self._from_root(functools.partial(_broadcast, weights + state))
            self.broadcast_done = True

    def _from_root(self, send: Callable[[int], None]) -> None:
        has_shrunk = mode() == "elastic" and self.root_rank >= size()
        from_root_or_heir(send, 0 if has_shrunk else self.root_rank)

    def _send_what_all_have(self, root: int) -> None:
        # Only the root may have loaded a checkpoint, and so have built its model or optimizer.
        self._build_optimizer_as_root_has(root)
        parts = self._parts()
        counts = gather_objects(lambda: list(map(len, parts)), f"{_NAME}.counts")
        for variables, ranks_counts in zip(parts, zip(*counts, strict=True), strict=True):
            if len(set(ranks_counts)) == 1:
                _broadcast(variables, root)

    def _build_optimizer_as_root_has(self, root: int) -> None:
        """Or ranks could average gradients that have different loss scales."""
        optimizer = getattr(self.model, "optimizer", None)
        is_built = getattr(optimizer, "built", None)  # Only Keras 3 has it.
        root_has = gather_by_rank(lambda: is_built, f"{_NAME}.built").get(root)
        if root_has and optimizer is not None and is_built is False and self.model.built:
            optimizer.build(self.model.trainable_variables)

    def _parts(self) -> tuple[list[Any], list[Any]]:
        model = self.model
        return shared_variables(weights_of(model), optimizers_of(model), self._local_variables)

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


def _broadcast(variables: list[Any], root: int) -> None:
    values = list(map(read, variables))
    broadcast_arrays(values, root, _NAME)
    if rank() != root:
        for variable, value in zip(variables, values, strict=True):
            write(variable, value)
