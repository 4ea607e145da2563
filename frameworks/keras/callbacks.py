"""Horovod's callbacks for Keras."""

from os import PathLike as _PathLike

from adaptrain.keras import _metrics
from adaptrain.keras._broadcast import (
    BroadcastGlobalVariablesCallback as BroadcastGlobalVariablesCallback,
)
from adaptrain.keras._learning_rate import (
    LearningRateScheduleCallback as LearningRateScheduleCallback,
)
from adaptrain.keras._learning_rate import LearningRateWarmupCallback as LearningRateWarmupCallback
from adaptrain.keras._metrics import MetricAverageCallback as MetricAverageCallback


class BestModelCheckpoint(_metrics.BestModelCheckpoint):
    """Keras's ModelCheckpoint with `save_best_only`. Pass `filepath`, or set it before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        *,
        filepath: str | _PathLike[str] | None = None,
    ) -> None:
        super().__init__(monitor, verbose, False, mode, save_freq, filepath=filepath)
