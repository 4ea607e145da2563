"""Callbacks on an epoch's metrics."""

import os
from typing import Any

import numpy as np

from adaptrain._objects import gather_objects
from adaptrain.keras._callback import Callback
from adaptrain.keras._flavour import keras, read


class MetricAverageCallback(Callback):
    """Replaces each epoch's logs with the ranks' mean. List it before the callbacks that use them.

    A metric that only some ranks have is averaged over those.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: _as_array(value) for name, value in (logs or {}).items()}
        own = {name: value for name, value in values.items() if value.dtype.kind in "iuf"}
        reports = gather_objects(lambda: own, "keras.metrics")
        for name in own:
            mean = np.mean([report[name] for report in reports if name in report], 0, np.float64)
            logs[name] = mean if mean.ndim else float(mean)


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    if hasattr(value, "numpy"):
        return read(value)
    return np.asarray(value if isinstance(value, int | float | np.ndarray | np.number) else None)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Keras's ModelCheckpoint with `save_best_only`. Pass `filepath`, or set it before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Keras checks the suffix at once.
        stand_in = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(
            filepath or stand_in, monitor, verbose, True, save_weights_only, mode, save_freq
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save. Pass or set its filepath.")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
