"""Horovod's elastic interface for PyTorch: `hvd.elastic`."""

from collections.abc import Callable
from typing import Any, TypeVar

from adaptrain import _elastic
from adaptrain.elastic import ObjectState, State
from adaptrain.torch._elastic.sampler import ElasticSampler
from adaptrain.torch._elastic.state import TorchState
from adaptrain.torch._roster import abandon_steps

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run(func: _Function) -> _Function:
    """`adaptrain.elastic.run`, which here also drops the gradients of an unfinished step."""
    return _elastic.run(func, abandon=abandon_steps)
