"""Horovod's Keras interface, on TensorFlow or PyTorch: `import adaptrain.keras as hvd`."""

from adaptrain._job_api import *  # noqa: F403
from adaptrain._objects import allgather_object as allgather_object
from adaptrain._objects import broadcast_object as broadcast_object
from adaptrain.keras import callbacks as callbacks
from adaptrain.keras import elastic as elastic
from adaptrain.keras._functions import Compression as Compression
from adaptrain.keras._functions import PartialDistributedOptimizer as PartialDistributedOptimizer
from adaptrain.keras._functions import allgather as allgather
from adaptrain.keras._functions import broadcast as broadcast
from adaptrain.keras._functions import broadcast_global_variables as broadcast_global_variables
from adaptrain.keras._functions import load_model as load_model
from adaptrain.keras._functions import reducescatter as reducescatter
from adaptrain.keras._signatures import DistributedOptimizer as DistributedOptimizer
from adaptrain.keras._signatures import allreduce as allreduce
