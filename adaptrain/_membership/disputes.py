"""Why workers that have all come to a meeting may not all go on together."""

from adaptrain._bootstrap.roster import check_agreement
from adaptrain._membership.census import Worker
from adaptrain._membership.groups import largest_group
from adaptrain._membership.messages import Message


def cut_off(present: list[Worker], failed_dials: dict[tuple[int, int], str]) -> dict[Worker, str]:
    """Those that must go so that the rest can reach each other, each with the reason.

    All have come since they were accused, so none of the accusations is about a death.
    """
    accused = {(one.id, other) for one in present for other in one.request["silent"]}
    # A cut silences both ends. A rank that was only slow to start its engine accuses nobody.
    cuts = {pair: "" for pair in sorted(accused) if pair[::-1] in accused} | failed_dials
    if not cuts:
        return {}
    by_id = {one.id: one for one in present}
    holders = {one.id for one in present if one.request["has_state"]}
    kept = set(largest_group(list(by_id), holders, cuts))
    reasons = {}
    for pair, cause in cuts.items():
        for one, other in (pair, pair[::-1]):
            if other in kept and one in by_id and one not in kept:
                where = f"it is cut off from worker {other} on {by_id[other].host}"
                reasons[by_id[one]] = f"{where} ({cause})" if cause else where
    return reasons


def difference(workers: list[Worker]) -> str:
    """How their versions or settings differ, if they do."""
    try:
        check_agreement([worker.request["terms"] for worker in workers])
    except ValueError as error:
        return str(error)
    return ""


def misfit(newcomer: Worker, terms: Message) -> str:
    """How its version or settings differ from the running job's, if they do."""
    own = newcomer.request["terms"]["shared"]
    return ", and ".join(
        f"{name} is {own.get(name, 'unknown')} there, but {value} in the job"
        for name, value in terms["shared"].items()
        if own.get(name) != value
    )
