"""What a program commits, goes back to after a failure, and hands to newcomers."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from adaptrain import _regrouping, _runtime
from adaptrain._arrays import arrays
from adaptrain._errors import HostsUpdatedInterrupt
from adaptrain._objects import broadcast_object
from adaptrain._reduce_ops import Sum

_REMOVALS, _ADDITIONS = 1, 2
_state_numbers = itertools.count()


def _saving_afterwards(sync: Callable[..., Any]) -> Callable[..., Any]:
    """Only the outermost sync() saves: one that fails half way must leave the commit as it was."""

    @functools.wraps(sync)
    def sync_and_save(self: "State", *args: Any, **kwargs: Any) -> Any:
        if self._is_syncing:
            return sync(self, *args, **kwargs)
        self._is_syncing = True
        try:
            result = sync(self, *args, **kwargs)
        finally:
            self._is_syncing = False
        self.save()
        self._is_in_step = True
        _regrouping.state_received()
        return result

    return sync_and_save


class State:
    """A base for states. A subclass supplies `save`, `restore` and `sync`, and may add `reset`."""

    # Whom sync() copies: rank 0, unless a job that carries on has lost it.
    _source_rank = 0
    _is_syncing = False
    # Until it is synced, the other ranks may be anywhere in the program.
    _is_in_step = False
    _commit_count = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.sync = _saving_afterwards(cls.sync)  # type: ignore[method-assign]

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object or broadcast_object
        self._rank = get_rank or _runtime.rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._state_number = next(_state_numbers)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call, without arguments, whenever the ranks have regrouped."""
        if not isinstance(callbacks, Iterable):
            raise TypeError(f"callbacks is {callbacks!r}, but must be a list of functions.")
        added = list(callbacks)
        for callback in added:
            if not callable(callback):
                raise TypeError(f"callbacks holds {callback!r}, which cannot be called.")
        self._reset_callbacks.extend(added)

    def on_reset(self) -> None:
        """Calls `reset` and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state in memory, and then calls `check_host_updates`."""
        self.save()
        self._commit_count += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt on all ranks at once, if some are to leave or to join."""
        if not self._is_in_step or _runtime.mode() != "elastic":
            return
        change = _regrouping.pending_change()
        own = np.array([1, change == _REMOVALS, change == _ADDITIONS], np.int32)
        present, removals, additions = arrays.allreduce_(
            own, name="adaptrain.elastic.commit", op=Sum
        )
        # A rank in join() has fallen behind, and could be the one whose state all would get.
        if present == _runtime.size() and (removals or additions):
            raise HostsUpdatedInterrupt(skip_sync=not additions)

    def save(self) -> None:
        """Keeps a copy of the state."""
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        """Goes back to the copy that was saved last."""
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        """Gives every rank the present state of rank 0, and saves it."""
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def reset(self) -> None:
        """Adapts to the job's new ranks. By default there is nothing to do."""

    def _saved_counters(self) -> list[int]:
        """The integers of the last commit, such as its epoch and batch, where they are known."""
        return []


def check_value_names(names: Iterable[str]) -> None:
    for name in names:
        if hasattr(State, name):
            raise ValueError(
                f"A state cannot hold a value named {name!r}, which would hide its own {name}. "
                "Choose another name."
            )


class ObjectState(State):
    """A state of picklable values. Each keyword argument becomes an attribute."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        check_value_names(kwargs)
        self._saved_state = copy_values(kwargs)
        self._assign(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._saved_state = copy_values(self._present_values())

    def restore(self) -> None:
        self._assign(copy_values(self._saved_state))

    def sync(self) -> None:
        # A function of the program's own may take nothing but the object.
        root: dict[str, Any] = {"root_rank": self._source_rank} if self._source_rank else {}
        values = self._bcast_object(self._present_values(), **root)
        if self._rank() != self._source_rank:
            self._assign(values)

    def _saved_counters(self) -> list[int]:
        return [int(one) for one in self._saved_state.values() if isinstance(one, int | np.integer)]

    def _present_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def copy_values(values: dict[str, Any], ready: dict[int, Any] | None = None) -> dict[str, Any]:
    """A deep copy. `ready` has copies that are made already, by the id of their original."""
    copies = {}
    # One for all, so that values which share an object still do.
    memo = dict(ready or {})
    for name, value in values.items():
        try:
            copies[name] = copy.deepcopy(value, memo)
        except Exception as error:
            raise TypeError(f"The state's value {name!r} cannot be copied: {error}") from error
    return copies
