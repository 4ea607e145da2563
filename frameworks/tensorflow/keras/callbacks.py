"""Horovod's callbacks for tf.keras."""

from adaptrain.keras._broadcast import (
    BroadcastGlobalVariablesCallback as BroadcastGlobalVariablesCallback,
)
from adaptrain.keras._learning_rate import (
    LearningRateScheduleCallback as LearningRateScheduleCallback,
)
from adaptrain.keras._learning_rate import LearningRateWarmupCallback as LearningRateWarmupCallback
from adaptrain.keras._metrics import BestModelCheckpoint as BestModelCheckpoint
from adaptrain.keras._metrics import MetricAverageCallback as MetricAverageCallback
