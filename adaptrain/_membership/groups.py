"""Which workers go on if some cannot reach each other, and in what order."""

from collections.abc import Callable, Collection, Iterable, Sequence

# The search takes time that is exponential in this.
_MOST_CAMPS = 16

_Camp = frozenset[int]


def largest_group(
    seniors_first: Sequence[int], with_state: Collection[int], cuts: Iterable[tuple[int, int]]
) -> list[int]:
    """Workers with no cut between them: the most that have the state, the most, the oldest."""
    places = {worker: place for place, worker in enumerate(seniors_first)}
    foes: dict[int, set[int]] = {worker: set() for worker in places}
    for one, other in cuts:
        if one in places and other in places and one != other:
            foes[one].add(other)
            foes[other].add(one)

    def merit(group: Collection[int]) -> tuple[int, int, list[int]]:
        holders = sum(worker in with_state for worker in group)
        return holders, len(group), sorted((-places[worker] for worker in group), reverse=True)

    # Workers with the same foes stay or go together, so a partition has one camp for each side.
    alike: dict[frozenset[int], list[int]] = {}
    for worker, its_foes in foes.items():
        alike.setdefault(frozenset(its_foes), []).append(worker)
    camps = {frozenset(workers): its_foes for its_foes, workers in alike.items()}
    ranked = sorted(
        camps, key=lambda camp: (merit(camp)[0] > 0, -len(camps[camp]), merit(camp)), reverse=True
    )
    chosen = _search(ranked[:_MOST_CAMPS], camps, merit)
    for camp in ranked[_MOST_CAMPS:]:
        if camps[camp].isdisjoint(chosen):
            chosen |= camp
    return [worker for worker in seniors_first if worker in chosen]


def _search(
    left: list[_Camp],
    foes: dict[_Camp, frozenset[int]],
    merit: Callable[[Collection[int]], tuple[int, int, list[int]]],
) -> frozenset[int]:
    if not left:
        return frozenset()
    first, *rest = left
    friends = [camp for camp in rest if foes[first].isdisjoint(camp)]
    including = first | _search(friends, foes, merit)
    if len(friends) == len(rest):
        return including
    return max(including, _search(rest, foes, merit), key=merit)


def by_host(hosts: Sequence[str], after: str | None) -> list[int]:
    """An order for workers on these hosts that keeps each host's together, from `after` on."""
    firsts = {host: place for place, host in reversed(list(enumerate(hosts)))}
    return sorted(range(len(hosts)), key=lambda one: (hosts[one] != after, firsts[hosts[one]]))
