"""Horovod's elastic interface for TensorFlow: `hvd.elastic`."""

from adaptrain.elastic import ObjectState, State
from adaptrain.tensorflow._elastic import TensorFlowKerasState, TensorFlowState, run

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]
