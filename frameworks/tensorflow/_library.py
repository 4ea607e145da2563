"""Loads the native ops, and connects them to the engine."""

import ctypes
import functools
import importlib.util
from typing import Any

import tensorflow as tf

from adaptrain import _native


def _load() -> tuple[Any, ctypes.CDLL]:
    spec = importlib.util.find_spec("adaptrain._tensorflow_ops")
    if spec is None or spec.origin is None:
        raise ImportError("adaptrain's TensorFlow ops are missing. Install adaptrain again.")
    # First, since TensorFlow makes wrappers only for the ops that its own load defines.
    wrappers = tf.load_op_library(spec.origin)
    library = ctypes.CDLL(spec.origin)
    library.adaptrain_connect.restype = library.adaptrain_serve_xla.restype = ctypes.c_char_p
    if fault := library.adaptrain_connect(ctypes.c_void_p(_native.gateway_address())):
        raise ImportError(
            f"adaptrain cannot add its ops to TensorFlow {tf.__version__}: {fault.decode()}. "
            "Install TensorFlow 2.16 or later."
        )
    return wrappers, library


ops, _library = _load()


@functools.cache
def xla_fault() -> str:
    """Registers the custom calls. Returns why this TensorFlow's XLA cannot run them, if so."""
    return str(_library.adaptrain_serve_xla().decode())
