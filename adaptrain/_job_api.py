"""The names that `adaptrain` and every framework's module offer alike."""

from adaptrain._capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from adaptrain._errors import HorovodInternalError
from adaptrain._process_sets import ProcessSet, global_process_set
from adaptrain._reduce_ops import Adasum, Average, Max, Min, Product, Sum
from adaptrain._registration import add_process_set, init, remove_process_set
from adaptrain._runtime import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    live_ranks,
    local_rank,
    local_size,
    mpi_enabled,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "live_ranks",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
