"""ElasticSampler.

An epoch is one order of the samples, which ranks take in turns. So the batches that all of them
have finished are always a prefix of it, and one number records the progress of the whole job.
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adaptrain._runtime import rank, size
from torch.utils.data import Sampler


class ElasticSampler(Sampler[int]):
    """Shares out the samples of an epoch that have not been recorded, among the present ranks.

    All ranks get equally many: up to `size() - 1` samples are repeated at the end of the epoch.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"dataset is a {type(dataset).__name__}, which has no length.")
        self.dataset, self.shuffle, self.seed = dataset, shuffle, _integer("seed", seed)
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch. One that a reset has interrupted, or that was loaded, is continued."""
        epoch = _integer("epoch", epoch)
        # After an iteration, the same number comes from a program that calls this at the end.
        if epoch != self.epoch or self._was_iterated:
            self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank is done with its next `batch_size` samples.

        Batches count in the order in which they are recorded, whatever their `batch_idx`.
        """
        samples = _count("batch_size", batch_size) * self.num_replicas
        self.processed_num = min(self.processed_num + samples, len(self.dataset))

    def state_dict(self) -> dict[str, int]:
        """The job's progress. It is the same on all ranks, and fits any number of them."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if missing := {"epoch", "processed_num"} - set(state_dict):
            raise ValueError(f"state_dict has no {min(missing)!r}. Pass an ElasticSampler's.")
        epoch = _integer("epoch", state_dict["epoch"])
        processed = _count("processed_num", state_dict["processed_num"])
        self.epoch, self.processed_num = epoch, min(processed, len(self.dataset))
        self.reset()

    def reset(self) -> None:
        """Shares out what is left of the epoch among the job's present ranks."""
        self.rank, self.num_replicas = rank(), size()
        self._start = self.processed_num
        self._was_iterated = False

    def __iter__(self) -> Iterator[int]:
        self._was_iterated = True
        count = len(self.dataset)
        # Without set_epoch(), a pass after the epoch's end repeats the last one.
        if self.processed_num < count:
            self._start = self.processed_num
        turns = self.rank + self.num_replicas * np.arange(len(self))
        places = self._start + turns % max(1, count - self._start)
        indices = _order(count, self.seed + self.epoch)[places] if self.shuffle else places
        shard: list[int] = indices.tolist()
        return iter(shard)

    def __len__(self) -> int:
        return -(-max(0, len(self.dataset) - self._start) // self.num_replicas)


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int) -> NDArray[np.int_]:
    # Unlike NumPy's newer generators, this one gives the same order in every version.
    return np.random.RandomState(seed % 2**32).permutation(count)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None


def _count(name: str, value: Any) -> int:
    if (count := _integer(name, value)) < 0:
        raise ValueError(f"{name} is {count}, but must not be negative.")
    return count
