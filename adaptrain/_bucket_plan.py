"""Which gradients travel together."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from adaptrain._recipe import Groups

# Buckets double in size. Small ones put the network to work as soon as the backward pass begins.
# The largest are a fraction of the model, since the last one's copy back overlaps nothing.
_FIRST_BUCKET_BYTES = 128 << 10
_LARGEST_BUCKET_BYTES = (1 << 20, 32 << 20)
_BUCKETS_PER_MODEL = 16


class Load(NamedTuple):
    # What stands for its parameter in the program's groups.
    key: Hashable
    dtype: Hashable
    nbytes: int


def plan_buckets(loads: Sequence[Load], groups: Groups) -> Iterator[list[int]]:
    """Each bucket's places in `loads`, which are in the order of their readiness.

    A bucket has one dtype, or it could not start early.
    """
    if isinstance(groups, list):
        # A parameter that is listed twice, as a tied one may be, stays in its first group.
        label = {one: index for index, group in reversed(list(enumerate(groups))) for one in group}
    elif groups:
        label = {load.key: place * groups // len(loads) for place, load in enumerate(loads)}
    else:
        label = {}
    chosen = defaultdict(list)
    for place, load in enumerate(loads):
        if load.key in label:
            chosen[label[load.key], load.dtype].append(place)
    yield from chosen.values()
    yield from _by_size({place: load for place, load in enumerate(loads) if load.key not in label})


def _by_size(loads: dict[int, Load]) -> Iterator[list[int]]:
    open_buckets: dict[Hashable, tuple[list[int], int]] = {}
    low, high = _LARGEST_BUCKET_BYTES
    share = sum(load.nbytes for load in loads.values()) // _BUCKETS_PER_MODEL
    limit, largest = _FIRST_BUCKET_BYTES, min(max(share, low), high)
    for place, load in loads.items():
        bucket, size = open_buckets.pop(load.dtype, ([], 0))
        bucket.append(place)
        size += load.nbytes
        if size >= limit:
            yield bucket
            limit = min(2 * limit, largest)
        else:
            open_buckets[load.dtype] = bucket, size
    for bucket, _ in open_buckets.values():
        yield bucket
