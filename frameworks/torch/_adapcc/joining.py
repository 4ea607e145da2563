"""Starts the engine for AdapCC's interface, and has ranks succeed or fail together."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from adaptrain import _registration, _runtime
from adaptrain._objects import gather_objects
from adaptrain.torch._adapcc.arguments import at_least, whole_number
from adaptrain.torch.distributed._hook import _twin_of
from adaptrain.torch.distributed._lifetime import require_fixed_ranks
from torch.distributed.distributed_c10d import _get_default_group

T = TypeVar("T")


def together(action: Callable[[], T]) -> list[T]:
    """Each rank's result. A bad argument or file on one rank raises the same error on all."""

    def attempt() -> T | ValueError | OSError:
        try:
            return action()
        except (ValueError, OSError) as error:
            return error

    outcomes = gather_objects(attempt, "AdapCC set-up")
    results = []
    for outcome in outcomes:
        if isinstance(outcome, ValueError | OSError):
            raise outcome
        results.append(outcome)
    return results


def join_job(local_rank: int, world_rank: int, world_size: int) -> None:
    require_fixed_ranks("AdapCC's interface")
    if dist.is_initialized() and not _runtime.is_initialized():
        # This lets the ranks meet under any launcher that PyTorch knows.
        _twin_of(_get_default_group())
    _registration.init()
    together(lambda: _check_seat(local_rank, world_rank, world_size))


def _check_seat(local_rank: int, world_rank: int, world_size: int) -> None:
    at_least(0, "local_rank", local_rank)
    told = whole_number("world_rank", world_rank), whole_number("world_size", world_size)
    if told != (_runtime.rank(), _runtime.size()):
        raise ValueError(
            f"AdapCC.init() was told that its process is rank {told[0]} of {told[1]}, but it is "
            f"rank {_runtime.rank()} of {_runtime.size()}. Start the job with `python -m adapcc`, "
            "adaptrun or mpirun, or call torch.distributed.init_process_group() first."
        )
