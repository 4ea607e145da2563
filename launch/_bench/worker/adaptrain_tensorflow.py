"""adaptrain, used as a TensorFlow training loop uses it."""

from __future__ import annotations

import importlib.metadata

import tensorflow as tf

import adaptrain.tensorflow as hvd
from adaptrain._settings import Settings
from adaptrain.launch._bench.cases import Case
from adaptrain.launch._bench.contenders import Contender
from adaptrain.launch._bench.protocol import Setup
from adaptrain.launch._bench.worker.interfaces import Backend, Workload
from adaptrain.launch._bench.worker.tape_training import (
    Loss,
    TapeTraining,
    describe_tensorflow,
    use_one_thread,
)


class AdaptrainTape(Backend):
    def __init__(self, rank: int, setup: Setup) -> None:
        self._rank, self._size = rank, setup.size

    def start(self) -> None:
        use_one_thread()
        hvd.init()

    def describe(self) -> dict[str, object]:
        return {
            "version": importlib.metadata.version("adaptrain"),
            "settings": Settings.from_environment().shared(),
            **describe_tensorflow(),
        }

    def workload(self, case: Case, contender: Contender) -> Workload:
        return TapeTraining(case, self._rank, self._size, _differentiate)

    def close(self) -> None:
        hvd.shutdown()


def _differentiate(loss: Loss, variables: list[tf.Variable]) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        value = loss()
    return list(hvd.DistributedGradientTape(tape).gradient(value, variables))
