"""The ranks that take part in a call."""

import operator
import sys
from typing import Any

from adaptrain import _native, _runtime


class ProcessSet:
    """Some of the job's ranks, given as a list or as an mpi4py communicator.

    Pass it to `init` or `add_process_set` before any call uses it. Until then, and once it has
    been removed, `process_set_id` and the methods' results are None.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = None
        self._ranks: list[int] | None = None
        # The engine's own number for the set. Only members have one.
        self._engine_id: int | None = None
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is not None and isinstance(ranks_or_comm, mpi.Comm):
            self.mpi_comm = ranks_or_comm
        else:
            self._ranks = _sorted_ranks(ranks_or_comm)

    @property
    def ranks(self) -> list[int] | None:
        """In ascending order. Those of a communicator are known once the set is registered."""
        return None if self._ranks is None else list(self._ranks)

    def size(self) -> int | None:
        """How many ranks the set has."""
        return None if self.process_set_id is None else len(members(self))

    def rank(self) -> int | None:
        """This rank's place among the members. A `root_rank` is not such a place, but a rank."""
        return None if self.process_set_id is None else own_place(self)

    def included(self) -> bool | None:
        """Whether this rank is a member."""
        return None if self.process_set_id is None else _runtime.rank() in members(self)

    def __repr__(self) -> str:
        return f"ProcessSet({self.mpi_comm if self._ranks is None else self._ranks})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A copy of a model must use the same set as the original.
        return _find_or_make, (self.mpi_comm if self._ranks is None else self._ranks,)


class _GlobalProcessSet(ProcessSet):
    def __init__(self) -> None:
        self.process_set_id = self._engine_id = 0
        self.mpi_comm = None

    @property
    def ranks(self) -> list[int]:
        return list(range(_runtime.size()))

    def size(self) -> int:
        return _runtime.size()

    def rank(self) -> int:
        return _runtime.rank()

    def __repr__(self) -> str:
        return "global_process_set"

    def __reduce__(self) -> str:
        return "global_process_set"


global_process_set: ProcessSet = _GlobalProcessSet()

# By id. Ids are not used again within a job, so a stale one cannot name another set.
registered: dict[int, ProcessSet] = {0: global_process_set}


def register(process_set: ProcessSet, process_set_id: int, ranks: list[int]) -> None:
    process_set.process_set_id, process_set._ranks = process_set_id, ranks
    registered[process_set_id] = process_set
    if _runtime.is_waiting():  # It will be registered again after the meeting.
        return
    if process_set.included():
        label = f"process set {process_set_id}"
        process_set._engine_id = _runtime.session().declare_set(label, ranks)
    _native.add_gateway_set(process_set_id, ranks, process_set._engine_id)


def unregister(process_set_id: int) -> None:
    process_set = registered.pop(process_set_id)
    _native.remove_gateway_set(process_set_id)
    process_set.process_set_id = process_set._engine_id = None
    if process_set.mpi_comm is not None:
        process_set._ranks = None


def check_process_set(process_set: object) -> None:
    if not isinstance(process_set, ProcessSet):
        raise ValueError(
            f"process_set is {process_set!r}, but must be global_process_set or a ProcessSet."
        )


def engine_id(process_set: ProcessSet) -> int:
    """Raises ValueError unless this rank can make calls in the set."""
    check_process_set(process_set)
    if process_set._engine_id is not None:
        return process_set._engine_id
    if _runtime.is_waiting():
        _runtime.session()
        return engine_id(process_set)
    registered_id(process_set)
    raise _not_a_member(process_set)


def registered_id(process_set: ProcessSet) -> int:
    """The id that the program sees. Raises ValueError if there is none."""
    check_process_set(process_set)
    if process_set.process_set_id is None:
        _runtime.settings()  # Says so if init() has not been called.
        raise ValueError(
            f"{process_set!r} is not registered. Pass it to init() or to add_process_set()."
        )
    return process_set.process_set_id


def members(process_set: ProcessSet) -> list[int]:
    return process_set.ranks or []


def own_place(process_set: ProcessSet) -> int:
    ranks = members(process_set)
    if _runtime.rank() not in ranks:
        raise _not_a_member(process_set)
    return ranks.index(_runtime.rank())


def _not_a_member(process_set: ProcessSet) -> ValueError:
    return ValueError(
        f"Rank {_runtime.rank()} is not a member of {process_set!r}. Check included() first."
    )


def _sorted_ranks(given: Any) -> list[int]:
    try:
        ranks = sorted(map(operator.index, given))
    except TypeError:
        raise ValueError(
            f"A process set needs a list of ranks or an mpi4py communicator, not {given!r}."
        ) from None
    if len(set(ranks)) < len(ranks):
        raise ValueError(f"A process set cannot have a rank twice, as in {ranks}.")
    return ranks


def _find_or_make(ranks_or_comm: Any) -> ProcessSet:
    for process_set in registered.values():
        if process_set is not global_process_set and process_set.ranks == ranks_or_comm:
            return process_set
    return ProcessSet(ranks_or_comm)
