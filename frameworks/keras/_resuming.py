"""Has `fit` start an epoch in the middle, for which Keras has no argument."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any


def skip_batches(finished: int, steps: int | None) -> int:
    """For a callback at an epoch's beginning. Returns how many batches the epoch goes without.

    With `steps_per_epoch` the data is a stream, which stays where it is. Otherwise an epoch is a
    pass over the data, and those batches are read and dropped.
    """
    if not steps:
        return _start_over("Keras cannot count its batches. Pass steps_per_epoch to fit()")
    # The epoch may be shorter now that there are more ranks, and Keras fails on an empty one.
    skipped = min(finished, steps - 1)
    fit = _variables_of_fit()
    drops_data = not fit.get("steps_per_epoch")
    if hasattr(fit.get("epoch_iterator"), "_enumerate_iterator"):
        return _skip_in_keras_3(fit["epoch_iterator"], skipped, drops_data)
    if hasattr(fit.get("data_handler"), "_initial_step"):
        fit["data_handler"]._initial_step = skipped
        _drop(fit["iterator"], skipped * drops_data)
        return skipped
    return _start_over("this version or mode of Keras cannot skip batches")


def _skip_in_keras_3(epoch: Any, skipped: int, drops_data: bool) -> int:
    executions = skipped // epoch.steps_per_execution

    def the_rest() -> Iterator[Any]:
        del epoch._enumerate_iterator
        steps = epoch._enumerate_iterator()
        for _, (*_, batches) in zip(range(executions), steps, strict=False):
            _drop(batches, epoch.steps_per_execution * drops_data)
        yield from steps

    epoch._enumerate_iterator = the_rest
    return int(executions * epoch.steps_per_execution)


def _drop(batches: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(batches, None)


def _variables_of_fit() -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "fit":
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def _start_over(reason: str) -> int:
    warnings.warn(
        f"The interrupted epoch starts again from its first batch, since {reason}.",
        RuntimeWarning,
        stacklevel=1,
    )
    return 0
