"""Horovod's interface for tf.keras: `import adaptrain.tensorflow.keras as hvd`."""

from adaptrain._job_api import *  # noqa: F403
from adaptrain._objects import allgather_object as allgather_object
from adaptrain._objects import broadcast_object as broadcast_object
from adaptrain.keras._functions import Compression as Compression
from adaptrain.keras._functions import DistributedOptimizer as DistributedOptimizer
from adaptrain.keras._functions import PartialDistributedOptimizer as PartialDistributedOptimizer
from adaptrain.keras._functions import allgather as allgather
from adaptrain.keras._functions import allreduce as allreduce
from adaptrain.keras._functions import broadcast as broadcast
from adaptrain.keras._functions import broadcast_global_variables as broadcast_global_variables
from adaptrain.keras._functions import load_model as load_model
from adaptrain.keras._functions import reducescatter as reducescatter
from adaptrain.tensorflow.keras import callbacks as callbacks
from adaptrain.tensorflow.keras import elastic as elastic
