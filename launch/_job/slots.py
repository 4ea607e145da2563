"""Where an elastic job's workers should run. It does nothing itself, and is told the time."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from adaptrain.launch._hosts import Host

# A worker that has run for this long, and for the longest cooldown, clears its slot's record.
_GOOD_RUN_SECONDS = 60.0
# Slots that failed together come back apart, by up to this share of their cooldown.
_JITTER = 0.25


@dataclass(eq=False)
class _Slot:
    """One that is in use or has a record. A host's other slots are only counted."""

    host: str
    worker: int | None = None
    started: float = 0.0
    is_leaving: bool = False
    # Its last cooldown without the jitter, unless its record is clear.
    cooldown: float | None = None
    barred_until: float = -math.inf

    def worth(self) -> tuple[bool, bool, float]:
        """A host that shrinks loses the greatest first: barred, vacated, and then the youngest."""
        if self.worker is None:
            return True, True, self.barred_until
        return False, self.is_leaving, self.worker


class Slots:
    def __init__(
        self,
        max_size: int,
        cooldown_range: tuple[float, float] | None,
        draw: Callable[[], float] = random.random,
    ) -> None:
        self._max_size, self._cooldown_range, self._draw = max_size, cooldown_range, draw
        self._offered: dict[str, int] = {}
        self._slots: dict[str, list[_Slot]] = {}
        self._of_worker: dict[int, _Slot] = {}

    @property
    def offered(self) -> int:
        return sum(self._offered.values())

    def offer(self, hosts: Iterable[Host]) -> None:
        """The whole list. A slot that is no longer on it loses its record."""
        self._offered = {host.name: host.slots for host in hosts}
        self._tidy()

    def fill(self, now: float, start: Callable[[str], int]) -> None:
        """Takes free slots up to the maximum. ``start`` gives the id of a new worker on a host."""
        unused = (
            _Slot(host)
            for host, count in self._offered.items()
            for _ in range(count - len(self._slots.get(host, ())))
        )
        cooled = [
            slot
            for slot in itertools.chain(*self._slots.values())
            if slot.worker is None and slot.barred_until <= now
        ]
        room = self._max_size - len(self._wanted())
        for slot in list(itertools.islice(itertools.chain(unused, cooled), room)):
            if slot not in cooled:
                self._slots.setdefault(slot.host, []).append(slot)
            slot.worker, slot.started = start(slot.host), now
            self._of_worker[slot.worker] = slot
        self._tidy()

    def vacate(self, worker: int, now: float, *, failed: bool) -> float:
        """For how long its slot is barred, which may be infinite."""
        slot = self._of_worker.pop(worker)
        slot.worker, slot.is_leaving = None, False
        seconds = self._penalise(slot, now) if failed else 0.0
        if failed:
            slot.barred_until = now + seconds
        else:
            self._slots[slot.host].remove(slot)
        self._tidy()
        return seconds if slot in self._slots.get(slot.host, ()) else 0.0

    def dismiss(self, holders: Collection[int]) -> list[int]:
        """The workers that are to leave now, each named once. ``holders`` have the job's state.

        If none of those can stay, as many are kept as there is room for, and one at least.
        """
        wanted = self._wanted()
        unwanted = self.unwanted()
        if wanted.isdisjoint(holders):
            room = max(1, self._max_size - len(wanted))
            kept = [worker for worker in unwanted if worker in holders][:room]
            unwanted = [worker for worker in unwanted if worker not in kept]
        for worker in unwanted:
            self.expect_exit(worker)
        return unwanted

    def expect_exit(self, worker: int) -> None:
        """It no longer counts towards the maximum, but its slot is not free yet."""
        self._of_worker[worker].is_leaving = True
        self._tidy()

    def unwanted(self) -> list[int]:
        """The workers that have no place and are not yet leaving, oldest first."""
        staying = {worker for worker, slot in self._of_worker.items() if not slot.is_leaving}
        return sorted(staying - self._wanted())

    def is_leaving(self, worker: int) -> bool:
        return self._of_worker[worker].is_leaving

    def _wanted(self) -> set[int]:
        placed = sorted(
            slot.worker
            for host, slots in self._slots.items()
            for slot in slots[: self._offered.get(host, 0)]
            if slot.worker is not None and not slot.is_leaving
        )
        return set(placed[: self._max_size])

    def _penalise(self, slot: _Slot, now: float) -> float:
        if self._cooldown_range is None:
            return math.inf
        shortest, longest = self._cooldown_range
        if slot.cooldown is None or now - slot.started >= max(_GOOD_RUN_SECONDS, longest):
            slot.cooldown = shortest
        else:
            slot.cooldown = min(longest, 2 * slot.cooldown or 1.0)
        return min(longest, slot.cooldown * (1 + _JITTER * self._draw()))

    def _tidy(self) -> None:
        """Puts the slots that each host still offers first, and forgets the others once empty."""
        for host, slots in list(self._slots.items()):
            slots.sort(key=_Slot.worth)
            count = self._offered.get(host, 0)
            slots[count:] = [slot for slot in slots[count:] if slot.worker is not None]
            if not slots:
                del self._slots[host]
