"""Collectives on Python objects, which travel as pickles."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from adaptrain._arrays import arrays
from adaptrain._collectives import synchronize
from adaptrain._errors import HorovodInternalError
from adaptrain._native import ALLGATHER
from adaptrain._process_sets import ProcessSet, global_process_set, members
from adaptrain._runtime import rank, session
from adaptrain._treatments import rejecting

_FAILED = -1


def broadcast_bytes(
    produce: Callable[[], bytes], root_rank: int, name: str | None, process_set: ProcessSet
) -> bytes:
    """What `produce` returns on the root. If it raises, all ranks do, and none is left waiting."""
    session()  # A newcomer to an elastic job joins here. Until then its rank is a guess.
    data, failure = b"", None
    if rank() == root_rank:
        try:
            data = produce()
        except Exception as error:
            failure = error
    own_length = np.int64(len(data) if failure is None else _FAILED)
    length = int(arrays.broadcast(own_length, root_rank, name and f"{name}.size", process_set))
    if failure is not None:
        raise failure
    if length == _FAILED:
        raise HorovodInternalError(f"Rank {root_rank} could not pickle what it was to broadcast.")
    buffer = np.frombuffer(bytearray(data or length), np.uint8)
    arrays.broadcast_(buffer, root_rank, name and f"{name}.data", process_set)
    return buffer.tobytes()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj`, which must be picklable."""
    data = broadcast_bytes(lambda: pickle.dumps(obj), root_rank, name, process_set)
    return obj if rank() == root_rank else pickle.loads(data)


def gather_by_rank(
    produce: Callable[[], Any], name: str | None, process_set: ProcessSet = global_process_set
) -> dict[int, Any]:
    """What `produce` returns on each member. If it raises on one, the call fails on all.

    The keys are ranks in the job, in ascending order. A rank that was lost has no entry.
    """
    with rejecting(ALLGATHER, name, process_set):
        own = np.frombuffer(pickle.dumps(produce()), np.uint8)
    data, lengths = synchronize(arrays.start_allgather(own, name, process_set))
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return {
        member: pickle.loads(data[start:end])
        for member, (start, end) in zip(members(process_set), bounds, strict=True)
        if start < end  # No pickle is empty.
    }


def gather_objects(
    produce: Callable[[], Any], name: str | None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """The values of `gather_by_rank`. Their places are ranks only while no rank is lost."""
    return list(gather_by_rank(produce, name, process_set).values())


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every rank's `obj`, which must be picklable, in the order of the ranks.

    Ranks that a job has carried on without are left out.
    """
    return gather_objects(lambda: obj, name)
