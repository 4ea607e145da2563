"""Horovod's elastic interface for tf.keras: `hvd.elastic`."""

from adaptrain.keras.elastic import *  # noqa: F403
from adaptrain.keras.elastic import __all__ as __all__
