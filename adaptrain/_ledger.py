"""This rank's record of the job's process sets, and how it is carried into another epoch."""

from dataclasses import dataclass, field
from typing import Any

from adaptrain import _runtime
from adaptrain._process_sets import ProcessSet, members, register, registered, unregister


@dataclass
class Ledger:
    is_dynamic: bool = False
    last_id: int = 0
    # For each id, the ids of all sets that came from the same communicator's split, or just itself.
    parts: dict[int, list[int]] = field(default_factory=dict)

    def add(self, own: ProcessSet, own_ranks: list[int], split: list[list[int]]) -> None:
        ids = list(range(self.last_id + 1, self.last_id + 1 + len(split)))
        self.last_id = ids[-1]
        for process_set_id, ranks in zip(ids, split, strict=True):
            self._enter(
                own if ranks is own_ranks else ProcessSet(ranks), process_set_id, ranks, ids
            )

    def remove(self, ids: list[int]) -> None:
        for process_set_id in ids:
            del self.parts[process_set_id]
            unregister(process_set_id)

    def clear(self) -> None:
        self.remove(list(self.parts))
        self.is_dynamic, self.last_id = False, 0

    def describe(self) -> dict[str, Any]:
        """Fit for JSON."""
        sets = [[one, members(registered[one]), ids] for one, ids in self.parts.items()]
        return {"is_dynamic": self.is_dynamic, "last_id": self.last_id, "sets": sets}

    def objects(self) -> dict[tuple[int, ...], ProcessSet]:
        """The program's own, by their ranks."""
        return {tuple(members(registered[one])): registered[one] for one in self.parts}

    def adopt(self, described: dict[str, Any], objects: dict[tuple[int, ...], ProcessSet]) -> None:
        """Makes it as described, apart from sets that have more ranks than the job now has."""
        self.clear()
        self.is_dynamic, self.last_id = described["is_dynamic"], described["last_id"]
        for process_set_id, ranks, ids in described["sets"]:
            if _runtime.is_waiting() or ranks[-1] < _runtime.size():
                self._enter(
                    objects.get(tuple(ranks)) or ProcessSet(ranks), process_set_id, ranks, ids
                )
            elif _runtime.rank() == 0:
                _runtime.warn(
                    f"the process set of the ranks {ranks} is no longer registered, since the job "
                    f"now has only {_runtime.size()}."
                )

    def _enter(
        self, one: ProcessSet, process_set_id: int, ranks: list[int], ids: list[int]
    ) -> None:
        _runtime.linger_at_shutdown()
        register(one, process_set_id, ranks)
        self.parts[process_set_id] = ids


ledger = Ledger()
