"""Callbacks that change the learning rate."""

from collections.abc import Callable
from typing import Any

from adaptrain._runtime import rank, size
from adaptrain.keras._anatomy import innermost, velocities_of
from adaptrain.keras._callback import Callback
from adaptrain.keras._flavour import read, scale, write


class LearningRateScheduleCallback(Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    A number as `multiplier` is a decay by that factor in each epoch. Without `staircase` the rate
    changes with each batch, and `epoch` has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is None, but must be the learning rate to multiply.")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1

    def on_train_begin(self, logs: Any = None) -> None:
        self._rate()
        self._steps = 1 if self.staircase else self.steps_per_epoch or self.params.get("steps")
        if not self._steps:
            raise ValueError(
                f"{type(self).__name__} cannot tell how many batches an epoch has. Pass "
                "steps_per_epoch to it or to fit()."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch
        if self.staircase:
            self._follow(epoch)

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.staircase:
            self._follow(self.current_epoch + batch / self._steps)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(read(self._rate()))

    def _follow(self, epoch: float) -> None:
        has_ended = self.end_epoch is not None and self.current_epoch >= self.end_epoch
        if self.current_epoch >= self.start_epoch and not has_ended:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def _set_rate(self, rate: float) -> None:
        variable = self._rate()
        old = float(read(variable))
        write(variable, rate)
        new = float(read(variable))
        if self.momentum_correction and old not in (0, new):
            # The same as scaling the momentum for one batch, which is a constant in Keras's graph.
            for velocity in velocities_of(self.model.optimizer):
                scale(velocity, new / old)

    def _rate(self) -> Any:
        optimizer = innermost(self.model.optimizer)
        rate = optimizer.learning_rate
        if callable(vars(optimizer).get("_learning_rate", rate)):
            raise ValueError(
                f"{type(self).__name__} cannot set a learning rate that follows a schedule. Give "
                "the optimizer a number."
            )
        return rate


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate with each batch, in a line from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counted to the batch's end, so that the last one has the full rate.
            progress = min(1.0, (epoch + 1 / self._steps) / warmup_epochs)
            return (1 + progress * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.warmup_epochs, self.verbose = warmup_epochs, verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if epoch < self.warmup_epochs <= epoch + 1:
            # With steps_per_execution, the last batch has had no call of its own.
            self._set_rate(self.initial_lr)
            if self.verbose and rank() == 0:
                print(f"\nEpoch {epoch + 1}: warmed the learning rate up to {self.initial_lr:g}.")
        super().on_epoch_end(epoch, logs)
