"""Horovod's TensorFlow interface: `import adaptrain.tensorflow as hvd`."""

from adaptrain._job_api import *  # noqa: F403
from adaptrain.tensorflow import elastic as elastic
from adaptrain.tensorflow._collectives import Compression as Compression
from adaptrain.tensorflow._collectives import allgather as allgather
from adaptrain.tensorflow._collectives import allreduce as allreduce
from adaptrain.tensorflow._collectives import alltoall as alltoall
from adaptrain.tensorflow._collectives import broadcast as broadcast
from adaptrain.tensorflow._collectives import grouped_allgather as grouped_allgather
from adaptrain.tensorflow._collectives import grouped_allreduce as grouped_allreduce
from adaptrain.tensorflow._collectives import grouped_reducescatter as grouped_reducescatter
from adaptrain.tensorflow._collectives import join as join
from adaptrain.tensorflow._collectives import local_rank_op as local_rank_op
from adaptrain.tensorflow._collectives import local_size_op as local_size_op
from adaptrain.tensorflow._collectives import process_set_included_op as process_set_included_op
from adaptrain.tensorflow._collectives import rank_op as rank_op
from adaptrain.tensorflow._collectives import reducescatter as reducescatter
from adaptrain.tensorflow._collectives import size_op as size_op
from adaptrain.tensorflow._optimizer import DistributedOptimizer as DistributedOptimizer
from adaptrain.tensorflow._state import BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook
from adaptrain.tensorflow._state import allgather_object as allgather_object
from adaptrain.tensorflow._state import broadcast_ as broadcast_
from adaptrain.tensorflow._state import broadcast_global_variables as broadcast_global_variables
from adaptrain.tensorflow._state import broadcast_object as broadcast_object
from adaptrain.tensorflow._state import broadcast_object_fn as broadcast_object_fn
from adaptrain.tensorflow._state import broadcast_variables as broadcast_variables
from adaptrain.tensorflow._sync_batch_norm import SyncBatchNormalization as SyncBatchNormalization
from adaptrain.tensorflow._tape import DistributedGradientTape as DistributedGradientTape
from adaptrain.tensorflow._tape import (
    PartialDistributedGradientTape as PartialDistributedGradientTape,
)
