"""Horovod's PyTorch interface: `import adaptrain.torch as hvd`."""

from adaptrain._common_api import *  # noqa: F403
from adaptrain.torch import elastic as elastic
from adaptrain.torch._collective_api import *  # noqa: F403
from adaptrain.torch._join import join as join
from adaptrain.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from adaptrain.torch._state import broadcast_optimizer_state as broadcast_optimizer_state
from adaptrain.torch._state import broadcast_parameters as broadcast_parameters
from adaptrain.torch._sync_batch_norm import SyncBatchNorm as SyncBatchNorm
