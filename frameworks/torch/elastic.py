"""Horovod's elastic interface for PyTorch: `hvd.elastic`."""

from adaptrain.elastic import ObjectState, State, run
from adaptrain.torch._elastic.sampler import ElasticSampler
from adaptrain.torch._elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
