"""`init`, and the calls in which all ranks agree on the job's process sets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from adaptrain import _runtime
from adaptrain._bootstrap.exchange import name_ranks
from adaptrain._errors import HorovodInternalError
from adaptrain._ledger import ledger
from adaptrain._objects import gather_by_rank
from adaptrain._process_sets import ProcessSet, global_process_set, members, registered

T = TypeVar("T")

_NEEDS_MPI = "A communicator can be a process set only in a job that MPI started."


@dataclass(frozen=True)
class _Communicator:
    """A communicator as one rank sees it, in ranks of MPI_COMM_WORLD."""

    own_rank: int
    members: list[int]

    def __str__(self) -> str:
        return "a communicator"


_Proposal = list[int] | _Communicator


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job. Every rank must call it, and calling it again does nothing.

    `comm`, an mpi4py communicator or a list of ranks, makes a job of only some processes.
    `process_sets` lists the sets to register, or is "dynamic" to allow `add_process_set`.
    """
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    if is_dynamic or process_sets is None:
        process_sets = ()
    if isinstance(process_sets, str) or not isinstance(process_sets, Iterable):
        raise ValueError(
            f'process_sets is {process_sets!r}, but must be a list of ProcessSets or "dynamic".'
        )
    sets = [_as_process_set(one) for one in process_sets if one is not global_process_set]

    def prepare() -> None:
        _open_ledger()
        ledger.is_dynamic = is_dynamic
        _register_together("init", lambda: sets)

    _runtime.initialise(comm, prepare)


def restorer() -> Callable[[], None]:
    """Returns what registers the present process sets again, in the next job or epoch."""
    described, objects = ledger.describe(), ledger.objects()

    def restore() -> None:
        _open_ledger()
        ledger.adopt(described, objects)

    return restore


def _open_ledger() -> None:
    _runtime.at_shutdown(ledger.clear)
    if _runtime.is_waiting():
        _runtime.at_meeting(ledger.describe, _reconcile)


def _reconcile(ledgers: list[Any], is_as_launched: bool) -> None:
    """After a meeting. Later epochs follow the oldest rank, whatever the others have missed."""
    objects = ledger.objects()
    ledger.clear()
    if is_as_launched:
        proposals = [[ranks for _, ranks, _ in one["sets"]] for one in ledgers]
        dynamic = [one["is_dynamic"] for one in ledgers]
        _require_agreement("init", dict(enumerate(map(_describe, dynamic, proposals))))
        _check_new(proposals[0])
    ledger.adopt(ledgers[0], objects)


def add_process_set(process_set: Any) -> ProcessSet:
    """Registers a ProcessSet, or a new one of these ranks, and returns it. All ranks call it."""
    _require_dynamic("add_process_set")
    return _register_together("add_process_set", lambda: [_as_process_set(process_set)])[0]


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call it. Returns False for the global set, and for one that is not registered."""
    _require_dynamic("remove_process_set")

    def own_id() -> int | None:
        if not isinstance(process_set, ProcessSet):
            raise ValueError(f"process_set is {process_set!r}, but must be a ProcessSet.")
        return process_set.process_set_id

    own_ids = _gather("remove_process_set", own_id)
    parts = {rank: ledger.parts.get(one or 0, []) for rank, one in own_ids.items()}
    descriptions = {
        rank: " and ".join(str(members(registered[one])) for one in ids) or "no set that can go"
        for rank, ids in parts.items()
    }
    _require_agreement("remove_process_set", descriptions)
    ledger.remove(removed := parts[_runtime.rank()])
    return bool(removed)


def _as_process_set(given: Any) -> ProcessSet:
    return given if isinstance(given, ProcessSet) else ProcessSet(given)


def _require_dynamic(call: str) -> None:
    is_allowed = _runtime.settings().dynamic_process_sets or ledger.is_dynamic
    if not (is_allowed and _runtime.init_was_called()):
        raise ValueError(
            f'{call}() needs init(process_sets="dynamic"), or init() with '
            "HOROVOD_DYNAMIC_PROCESS_SETS=1."
        )


def _gather(call: str, produce: Callable[[], T]) -> dict[int, T]:
    """What `produce` returns on each rank. All three calls share a name, so that a mix fails."""
    if _runtime.is_waiting():
        # The others have made this call long ago, or will tell of it at the meeting.
        return {_runtime.rank(): produce()}
    reports = gather_by_rank(lambda: (call, produce()), "adaptrain.process_sets")
    calls = {rank: f"its arguments to {made}()" for rank, (made, _) in reports.items()}
    _require_agreement(call, calls)
    return {rank: value for rank, (_, value) in reports.items()}


def _require_agreement(call: str, descriptions: dict[int, str]) -> None:
    camps: dict[str, list[int]] = {}
    for rank, description in descriptions.items():
        camps.setdefault(description, []).append(rank)
    if len(camps) > 1:
        sides = [f"{name_ranks(ranks)} passed {what}" for what, ranks in camps.items()]
        raise HorovodInternalError(
            f"{call}: {', but '.join(sides)}. Every rank, member or not, must register and remove "
            "the same process sets in the same order."
        )


def _register_together(call: str, produce: Callable[[], list[ProcessSet]]) -> list[ProcessSet]:
    sets: list[ProcessSet] = []

    def propose() -> tuple[bool, list[_Proposal]]:
        sets.extend(produce())
        return ledger.is_dynamic, [_proposal(one) for one in sets]

    reports = _gather(call, propose)
    _require_agreement(call, {rank: _describe(*report) for rank, report in reports.items()})
    columns = zip(*(proposals for _, proposals in reports.values()), strict=True)
    splits = [_parts_of(column) for column in columns]
    _check_new([ranks for parts in splits for ranks in parts])
    for process_set, parts in zip(sets, splits, strict=True):
        own = next((ranks for ranks in parts if _runtime.rank() in ranks), parts[0])
        ledger.add(process_set, own, parts)
    return sets


def _proposal(process_set: ProcessSet) -> _Proposal:
    if (comm := process_set.mpi_comm) is None:
        return members(process_set)
    if _runtime.mode() != "fixed":
        raise ValueError(_NEEDS_MPI)
    from mpi4py import MPI

    ranks = []
    if comm != MPI.COMM_NULL:
        group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
        ranks = group.Translate_ranks(None, world)
        group.Free()
        world.Free()
    return _Communicator(MPI.COMM_WORLD.Get_rank(), ranks)


def _describe(is_dynamic: bool, proposals: Sequence[_Proposal]) -> str:
    return " and ".join(map(str, proposals)) or ('"dynamic"' if is_dynamic else "no process set")


def _parts_of(proposals: Sequence[Any]) -> list[list[int]]:
    """The sets that the ranks' proposals stand for. A split communicator gives several."""
    if not isinstance(proposals[0], _Communicator):
        return [proposals[0]]
    in_job = {proposal.own_rank: rank for rank, proposal in enumerate(proposals)}
    if len(in_job) < len(proposals):
        raise ValueError(_NEEDS_MPI)
    distinct = {tuple(sorted(proposal.members)) for proposal in proposals} - {()}
    if outside := sorted(set().union(*distinct) - in_job.keys()):
        raise ValueError(
            f"A process set's communicator has {name_ranks(outside)} of MPI_COMM_WORLD, outside "
            "the job."
        )
    parts = sorted(sorted(in_job[rank] for rank in ranks) for ranks in distinct)
    if sum(map(len, parts)) > len(set().union(*parts)):
        raise ValueError(f"The ranks passed communicators that overlap, with the ranks {parts}.")
    return parts or [[]]


def _check_new(candidates: list[list[int]]) -> None:
    """All ranks have the same candidates, so either all raise or none does."""
    known = [members(process_set) for process_set in registered.values()]
    # Until it has met the others, a rank can only guess how many they are.
    is_sure = not _runtime.is_waiting()
    known = known if is_sure else [[], *known[1:]]
    for ranks in candidates:
        if not ranks or ranks[0] < 0 or (is_sure and ranks[-1] >= _runtime.size()):
            raise ValueError(
                f"A process set has the ranks {ranks}, but needs one or more of 0 to "
                f"{_runtime.size() - 1}."
            )
        if ranks in known:
            which = "global_process_set" if ranks == known[0] else "Another process set"
            raise ValueError(f"{which} already has the ranks {ranks}. Use that one.")
        known.append(ranks)
