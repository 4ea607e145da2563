"""Which ranks a call went without, in a job that carries on when ranks are lost.

Any two calls may have had different contributors. Whatever combines the results of several, or
counts ranks, must therefore ask each call. The answers are the same on all ranks.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from adaptrain._reductions import Reductions
from adaptrain._runtime import mode, session
from adaptrain._submission import synchronize

T = TypeVar("T")


def carries_on() -> bool:
    return mode() == "carry-on"


def missed_by(handle: int) -> list[int]:
    """The members that were lost before the call ran. It may wait, and leaves the handle valid."""
    return session().missed_by(handle) if carries_on() else []


def allreduce_and_missed(
    collectives: Reductions[T], tensor: T, **options: Any
) -> tuple[T, list[int]]:
    if not carries_on():  # A blocking call is quicker.
        return collectives.allreduce(tensor, **options), []
    handle = collectives.allreduce_async(tensor, **options)
    lost = missed_by(handle)
    return synchronize(handle), lost


class _Spoilt(Exception):
    pass


class Attempt:
    """Calls that count only if they all had the same contributors."""

    def __init__(self) -> None:
        self._has_begun = False
        self.lost: list[int] = []

    def allreduce(self, collectives: Reductions[T], tensor: T, **options: Any) -> T:
        result, lost = allreduce_and_missed(collectives, tensor, **options)
        if self._has_begun and lost != self.lost:
            raise _Spoilt
        self._has_begun, self.lost = True, lost
        return result


def among_the_same_ranks(calls: Callable[[Attempt], T]) -> T:
    """Runs `calls` again if a rank is lost meanwhile, so it must change nothing before its last."""
    while True:
        try:
            return calls(Attempt())
        except _Spoilt:
            continue
