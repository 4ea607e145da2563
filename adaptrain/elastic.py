"""Horovod's elastic interface, for NumPy programs."""

from collections.abc import Callable
from typing import Any, TypeVar

from adaptrain import _elastic
from adaptrain._elastic import ObjectState, State

__all__ = ["ObjectState", "State", "run"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run(func: _Function) -> _Function:
    """Decorates a function whose first argument is a state, so that it outlives lost ranks.

    The state is synced from rank 0 before the function is called. After a HorovodInternalError
    the ranks regroup, go back to their last commit and call it again. After a
    HostsUpdatedInterrupt they do the same without going back.
    """
    return _elastic.run(func)
