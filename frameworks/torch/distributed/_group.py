"""The process group. PyTorch chooses its methods' names and arguments."""

# PyTorch's stubs list overloads for C++ that torch.distributed's functions never call.
# mypy: disable-error-code="override, assignment"

import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import _adaptrain_plugin
import torch.distributed as dist
from adaptrain._native import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    REDUCE,
    REDUCESCATTER,
)
from adaptrain.torch.distributed import _lifetime, _operations
from adaptrain.torch.distributed._calls import Call, Members
from adaptrain.torch.distributed._channel import Channel, Work, all_uncompiled
from adaptrain.torch.distributed._store import StoreExchange
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import _torchelastic_use_agent_store

Tensors = Sequence[Tensor]

_HEAD_START_SECONDS = 0.2


def create_group(options: Any) -> "Group":
    """What `init_process_group` and `new_group` call, on the members only."""
    return Group(
        options.store, options.group_rank, options.group_size, options.timeout, options.group_id
    )


@all_uncompiled
class Group(dist.ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        _lifetime.require_fixed_ranks("torch.distributed")
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._name, self._description = store, name, ""
        self._is_default = not dist.is_initialized()
        self._seconds = timeout.total_seconds()
        exchange = StoreExchange(store, rank, size, self._seconds)
        self._engine, job_ranks = _lifetime.connect(exchange)
        self._members = Members(rank, job_ranks)
        # PyTorch's names recur, after a group is destroyed and among groups with other members.
        self._label = f"group {name[:8]} ({exchange.meeting})"
        self._channel = self._open(self._label, job_ranks)
        self._routes: dict[tuple[int, int], Channel] = {}
        self._messages: Counter[tuple[int, int, int]] = Counter()
        # The store's host must not go on, and perhaps close it, while others still read from it.
        self.barrier().wait()

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Work:
        op = op or getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._start(ALLGATHER, opts, _operations.sparse_allreduce, tensor, op)
        return self._start(ALLREDUCE, opts, _operations.allreduce, [tensor], op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(ALLREDUCE, opts, _operations.allreduce, tensors, _op(opts))

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0, root: int | None = None) -> Work:
        root = getattr(opts, "rootRank", opts) if root is None else root
        return self._start(BROADCAST, opts, _operations.broadcast, _only(tensors), root)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor = _only(tensors)
        return self._start(REDUCE, opts, _operations.reduce, tensor, opts.rootRank, _op(opts))

    def allgather(self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._start(ALLGATHER, opts, _operations.allgather, outputs, inputs)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        return self._start(
            ALLGATHER, opts, _operations.allgather, zip(*outputs, strict=True), inputs
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._start(ALLGATHER, opts, _operations.allgather_single, outputs, inputs)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        arguments = _only(outputs), inputs[0], _op(opts)
        return self._start(REDUCESCATTER, opts, _operations.reduce_scatter, *arguments)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        arguments = outputs, inputs, _op(opts)
        return self._start(REDUCESCATTER, opts, _operations.reduce_scatter_single, *arguments)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(ALLTOALL, opts, _operations.alltoall, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        arguments = output, tensor, output_rows, input_rows
        return self._start(ALLTOALL, opts, _operations.alltoall_single, *arguments)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        arguments = outputs[0] if outputs else [], _only(inputs), opts.rootRank
        return self._start(ALLTOALL, opts, _operations.gather, *arguments)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        arguments = _only(outputs), inputs[0] if inputs else [], opts.rootRank
        return self._start(ALLTOALL, opts, _operations.scatter, *arguments)

    # The names that PyTorch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """As with Gloo, it ends only after the group's earlier collectives."""
        earlier = self._channel.unfinished()

        def await_earlier(_: object) -> None:
            for work in earlier:
                work.await_end()

        return self._start(BARRIER, opts, _operations.barrier, await_earlier)

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        return self._transfer(_only(tensors), self._members.rank, destination, tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._transfer(_only(tensors), source, self._members.rank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if self._members.size != 2:
            raise NotImplementedError(
                "The adaptrain backend cannot receive from whichever rank sends. Pass src, or "
                'make this call in a group from new_group(backend="gloo").'
            )
        return self.recv(tensors, 1 - self._members.rank, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def shutdown(self) -> None:
        self._close(in_good_order=True)
        if self._is_default and self._members.rank and _may_be_hosted_by_rank_0(self._store):
            # Rank 0 will now close the store. The next init_process_group() must not reach it.
            time.sleep(_HEAD_START_SECONDS)

    def abort(self) -> None:
        self._close(in_good_order=False)

    def get_group_store(self) -> Store:
        return self._store

    # The base class would ask its C++ backends for these, and has none.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def _get_backend(self, device: object) -> Any:
        return self

    def getBackendName(self) -> str:
        return _adaptrain_plugin.NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _open(self, label: str, job_ranks: list[int]) -> Channel:
        channel = Channel(self._engine.session, label, job_ranks)
        self._engine.channels.add(channel)
        return channel

    def _close(self, *, in_good_order: bool) -> None:
        if self._is_default:
            self._engine.release(in_good_order=in_good_order)
        for channel in (self._channel, *self._routes.values()):
            channel.close()
            self._engine.channels.discard(channel)

    def _start(
        self, collective: int, opts: Any, describe: Callable[..., None], *arguments: object
    ) -> Work:
        timeout = getattr(opts, "timeout", None)  # Negative if it is not set.
        seconds = max(timeout.total_seconds(), 0) if timeout else 0
        call = Call(self._members, collective)
        return self._channel.start(call, describe, arguments, seconds or self._seconds)

    def _transfer(self, tensor: Tensor, source: int, destination: int, tag: int) -> Work:
        """A broadcast between the two, on a channel for that direction."""
        ends = [self._members.job_rank(source), self._members.job_rank(destination)]
        if source == destination:
            raise ValueError(f"Rank {source} cannot send to or receive from itself.")
        route = source, destination
        if route not in self._routes:
            self._routes[route] = self._open(f"{self._label}, {source} to {destination}", ends)
        # Names pair in any order, as tags do. Without a name the engine can cache the request.
        name = ""
        if tag:
            self._messages[source, destination, tag] += 1
            name = f"tag {tag}, message {self._messages[source, destination, tag]}"
        call = Call(self._members, BROADCAST)
        call.source_rank = source
        channel = self._routes[route]
        return channel.start(call, _operations.broadcast, (tensor, source), self._seconds, name)


def _may_be_hosted_by_rank_0(store: Store) -> bool:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return isinstance(store, TCPStore) and not _torchelastic_use_agent_store()


def _only(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"The adaptrain backend takes one tensor a rank, not {len(tensors)}.")
    return tensors[0]


def _op(opts: Any) -> _operations.Op:
    return dist.ReduceOp.SUM if opts is None else opts.reduceOp
