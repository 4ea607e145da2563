"""Brings the values of variables from one rank to the others."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from adaptrain._arrays import arrays
from adaptrain._errors import HorovodInternalError
from adaptrain._native import BROADCAST
from adaptrain._objects import broadcast_object, gather_by_rank
from adaptrain._process_sets import ProcessSet, global_process_set, members
from adaptrain._runtime import mode, rank
from adaptrain._treatments import make_treatment

T = TypeVar("T")
Array = np.ndarray[Any, Any]

_STATE = "elastic.variables"


def broadcast_arrays(values: list[Array], root_rank: int, name: str) -> None:
    """Overwrites all of them or, after an error, none."""
    if values:
        treatment = make_treatment(BROADCAST, name, global_process_set, root_rank=root_rank)
        arrays._update_group(values, name, treatment, global_process_set)


def sync_arrays(values: list[Array], source: int) -> None:
    """Overwrites a state's values, which may be strings too."""
    outlines = gather_by_rank(lambda: list(map(_describe, values)), f"{_STATE}.outline")
    if source in outlines:
        _check_outlines(outlines, source)
    broadcast_arrays([one for one in values if one.dtype != object], source, _STATE)
    if texts := [one for one in values if one.dtype == object]:
        received = broadcast_object(texts, source, f"{_STATE}.strings")
        for own, value in zip(texts, received, strict=True):
            own[...] = value


def _describe(value: Array) -> str:
    return f"{'string' if value.dtype == object else value.dtype.name}{list(value.shape)}"


def _check_outlines(outlines: dict[int, list[str]], source: int) -> None:
    wanted = outlines[source]
    if not (odd := [one for one, outline in outlines.items() if outline != wanted]):
        return
    culprit = rank() if rank() in odd else odd[0]
    pairs = enumerate(itertools.zip_longest(outlines[culprit], wanted, fillvalue="missing"))
    place, (own, other) = next((at, pair) for at, pair in pairs if pair[0] != pair[1])
    # Only those that differ must end: a faulty newcomer should not cost the others their state.
    raise (ValueError if rank() in odd else HorovodInternalError)(
        f"The state's variable {place} is {own} on rank {culprit}, but {other} on rank {source}. "
        "Make the same variables on all ranks before elastic.run, with optimizer.build(variables) "
        "if an optimizer has any that are not the model's."
    )


def from_root_or_heir(
    send: Callable[[int], T],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    refusal: type[Exception] = HorovodInternalError,
) -> T:
    """Calls `send` with the root or, if the job has carried on without it, the lowest rank left."""
    while True:
        try:
            return send(root_rank)
        except refusal:
            if mode() != "carry-on":
                raise
            left = gather_by_rank(lambda: None, "variables.heir", process_set)
            if root_rank in left or root_rank not in members(process_set):
                raise
        lost, root_rank = root_rank, min(left)
        if rank() == root_rank:
            warnings.warn(
                f"Rank {lost} is lost, so rank {root_rank}'s variables are broadcast in its place.",
                RuntimeWarning,
                stacklevel=1,
            )
