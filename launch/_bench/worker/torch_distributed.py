"""``torch.distributed`` on Gloo or on adaptrain, and DistributedDataParallel on top of it."""

from __future__ import annotations

import functools
import importlib
import os
import socket
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore
from torch.nn.parallel import DistributedDataParallel

from adaptrain._settings import Settings
from adaptrain.launch._bench.cases import Case, Collective, Figure
from adaptrain.launch._bench.contenders import Contender
from adaptrain.launch._bench.protocol import Address, Setup
from adaptrain.launch._bench.worker.addresses import family_of, own_address
from adaptrain.launch._bench.worker.interfaces import Backend, Workload
from adaptrain.launch._bench.worker.sums import Floats, Sums
from adaptrain.launch._bench.worker.training import Training
from adaptrain.launch._bench.worker.transfers import ROOT, Transfers


def open_store(across_hosts: bool) -> Address:
    """Opens the place where the ranks meet, once, and returns its address."""
    store = _serve_store(across_hosts)
    return store.host, store.port


@functools.cache
def _serve_store(across_hosts: bool) -> TCPStore:
    address, _ = own_address(across_hosts)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((address, 0), family=family_of(address))
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class TorchDistributed(Backend):
    def __init__(self, backend: str, rank: int, setup: Setup, store: Address) -> None:
        self._backend, self._rank, self._setup, self._store = backend, rank, setup, store

    def start(self) -> None:
        if dist.is_initialized():  # Gloo and DDP share the process group.
            return
        torch.set_num_threads(1)
        if self._backend == "gloo":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", own_address(self._setup.across_hosts)[1])
        else:
            importlib.import_module("adaptrain.torch.distributed")
        store = TCPStore(*self._store)
        dist.init_process_group(
            self._backend, store=store, rank=self._rank, world_size=self._setup.size
        )

    def describe(self) -> dict[str, object]:
        version = str(torch.__version__)
        if self._backend == "gloo":
            return {"version": version, "interface": os.environ["GLOO_SOCKET_IFNAME"]}
        return {"version": version, "settings": Settings.from_environment().shared()}

    def workload(self, case: Case, contender: Contender) -> Workload:
        if case.collective is not Collective.ALLREDUCE:
            return Transfers(case, self._rank, self._setup.size, _bind_transfer)
        if case.figure is not Figure.STEP:
            return Sums(case, self._rank, self._setup.size, _bind)

        def distribute(
            model: torch.nn.Module, optimizer: torch.optim.Optimizer
        ) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
            return DistributedDataParallel(model, bucket_cap_mb=contender.bucket_cap_mb), optimizer

        return Training(case, self._rank, self._setup.size, distribute)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


def _bind(buffer: Floats) -> Callable[[], object]:
    tensor = torch.from_numpy(buffer)
    return lambda: dist.all_reduce(tensor)


def _bind_transfer(collective: Collective, source: Floats, target: Floats) -> Callable[[], object]:
    tensor, output = torch.from_numpy(source), torch.from_numpy(target)
    # PyTorch 2.13 renamed these two, and warns about the old names.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    calls: dict[Collective, Callable[[], object]] = {
        Collective.BROADCAST: lambda: dist.broadcast(tensor, ROOT),
        Collective.ALLGATHER: lambda: gather(output, tensor),
        Collective.REDUCESCATTER: lambda: scatter(output, tensor),
        Collective.ALLTOALL: lambda: dist.all_to_all_single(output, tensor),
    }
    return calls[collective]
