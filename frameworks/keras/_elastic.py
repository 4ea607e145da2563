"""The elastic state of a model, and the callbacks that commit it and resume `fit`."""

import contextlib
import numbers
import weakref
from typing import Any

from adaptrain import _variable_state
from adaptrain._elastic import State
from adaptrain._errors import HostsUpdatedInterrupt
from adaptrain._variable_state import Function, VariableState
from adaptrain.keras._anatomy import optimizers_of
from adaptrain.keras._backend import collectives
from adaptrain.keras._callback import Callback
from adaptrain.keras._flavour import BACKEND
from adaptrain.keras._interception import updater_of
from adaptrain.keras._model_store import ModelStore
from adaptrain.keras._resuming import skip_batches


def run(func: Function) -> Function:
    """Decorates a function whose first argument is a state, so that it outlives lost ranks.

    The state is synced from rank 0 before the function is called. When ranks are lost, leave or
    join, the function is called again, and should resume `fit` at `state.epoch`.
    """
    return collectives.elastic.run(func) if BACKEND == "tensorflow" else _variable_state.run(func)


class KerasState(VariableState):
    """A state of a model, its optimizer and picklable values.

    Each keyword argument becomes an attribute.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        super().__init__(ModelStore(self), kwargs)


class _StateCallback(Callback):
    def __init__(self, state: State) -> None:
        super().__init__()
        if not isinstance(state, State):
            raise TypeError(f"state is a {type(state).__name__}, but must be an elastic state.")
        self.state: Any = state


class _Counter(_StateCallback):
    """Keeps an attribute of the state up to date. Being told of an end twice changes nothing."""

    def __init__(self, state: State, attribute: str) -> None:
        super().__init__(state)
        value = getattr(state, attribute, None)
        if not _is_count(value, 0):
            raise ValueError(
                f"{type(self).__name__} counts in state.{attribute}, which is {value!r}. Make the "
                f"state with {attribute}=0."
            )
        _counters.add(self)


_counters: weakref.WeakSet[_Counter] = weakref.WeakSet()


class UpdateEpochStateCallback(_Counter):
    """Keeps the number of finished epochs in `state.epoch`.

    Resume with `initial_epoch=state.epoch`, or with `epochs=total - state.epoch`.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state, "epoch")
        self._earlier_epochs = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Those that Keras does not count, as it does with initial_epoch.
        self._earlier_epochs = max(self.state.epoch - epoch, 0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch = self._earlier_epochs + epoch + 1


class UpdateBatchStateCallback(_Counter):
    """Counts this epoch's finished batches in `state.batch`, and resumes after them."""

    def __init__(self, state: State) -> None:
        super().__init__(state, "batch")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.state.batch:
            self.state.batch = skip_batches(self.state.batch, self.params.get("steps"))

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class CommitStateCallback(_StateCallback):
    """Commits the state after every `batches_per_commit` batches of an epoch, and at its end."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if not _is_count(batches_per_commit, 1):
            raise ValueError(
                f"batches_per_commit is {batches_per_commit!r}, but must be 1, 2, 3 or more."
            )
        self.batches_per_commit = batches_per_commit
        self._finished = 0
        self._is_due = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_due = False
        self.state.check_host_updates()

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._finished = batch

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        # By the batch's number, which a newcomer knows too. One call may stand for several.
        every = self.batches_per_commit
        self._is_due |= (batch + 1) // every > self._finished // every
        self._finished = batch + 1
        # Keras cannot resume an epoch that has no batch left. Its own commit follows anyway.
        is_last = self._finished >= (self.params.get("steps") or float("inf"))
        if self._is_due and not is_last and not self._holds_passes():
            for counter in self._counters():
                counter.on_batch_end(batch)
            self._is_due = False
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for counter in self._counters():
            counter.on_epoch_end(epoch)
        # The next epoch will ask again. Later callbacks, such as a checkpoint, would otherwise miss
        # this one, and a fit() that is over or was stopped early would be called again.
        with contextlib.suppress(HostsUpdatedInterrupt):
            self.state.commit()

    def _counters(self) -> list[_Counter]:
        """Those of this fit(), which may be listed after this callback."""
        return [one for one in _counters if getattr(one, "params", None) is self.params]

    def _holds_passes(self) -> bool:
        """Whether backward_passes_per_step has sums that a reset would drop."""
        updaters = map(updater_of, optimizers_of(self.model))
        return any(one.holds_passes() for one in updaters if one is not None)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least
