"""The fault cases' training script: a loop as users write it, which reports each step."""

from __future__ import annotations

import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from adaptrain.launch._bench.cases import Mode
from adaptrain.launch._bench.faults.journal import Reporter
from adaptrain.launch._bench.worker import mlp
from adaptrain.launch._bench.worker.training import build_model, draw_batch, take_step

_BLOCKS = 2
_STEPS_PER_CHECKPOINT = 10


class _Trainer:
    def __init__(self) -> None:
        self.model = build_model(_BLOCKS)
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(
            self.model.parameters(), lr=mlp.LEARNING_RATE, momentum=0.9
        )
        self.copy_seconds = 0.0
        self._reporter = Reporter()

    def step(self, number: int, rank: int, gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._reporter.await_turn(number)
        take_step(self.model, self.optimizer, draw_batch(number, [rank]))
        # Where a script would average its loss. It shows who is in the job.
        hosts = gather(torch.tensor([self._reporter.host])).tolist()
        digest = 0
        for weights in self.model.parameters():
            digest = zlib.crc32(weights.detach().numpy().data, digest)
        self._reporter.report(number, hosts, digest, self.copy_seconds)
        self.copy_seconds = 0.0


def _train_with_adaptrain(*, elastic: bool) -> None:
    import adaptrain.torch as hvd

    hvd.init()
    trainer = _Trainer()
    trainer.optimizer = hvd.DistributedOptimizer(
        trainer.optimizer, trainer.model.named_parameters()
    )
    if not elastic:
        hvd.broadcast_parameters(trainer.model.state_dict(), root_rank=0)
        for number in range(1, sys.maxsize):
            trainer.step(number, hvd.rank(), hvd.allgather)

    class TimedState(hvd.elastic.TorchState):
        number: int

        def sync(self) -> None:
            start = time.monotonic()
            super().sync()
            trainer.copy_seconds += time.monotonic() - start

    def train(state: TimedState) -> None:
        while True:
            trainer.step(state.number, hvd.rank(), hvd.allgather)
            state.number += 1
            state.commit()

    hvd.elastic.run(train)(TimedState(trainer.model, trainer.optimizer, number=1))


def _train_with_torchrun() -> None:
    dist.init_process_group("gloo")
    trainer = _Trainer()
    model, first = trainer.model, 1
    # The testbed's own folder, which its hosts share.
    checkpoint = Path(tempfile.gettempdir(), "checkpoint.pt")
    if checkpoint.exists():
        weights, optimizer_state, first = torch.load(checkpoint)
        model.load_state_dict(weights)
        trainer.optimizer.load_state_dict(optimizer_state)
    trainer.model = nn.parallel.DistributedDataParallel(model)

    def gather(own: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.cat(parts)

    for number in range(first, sys.maxsize):
        trainer.step(number, dist.get_rank(), gather)
        if dist.get_rank() == 0 and number % _STEPS_PER_CHECKPOINT == 0:
            draft = checkpoint.with_suffix(".new")
            torch.save((model.state_dict(), trainer.optimizer.state_dict(), number + 1), draft)
            draft.replace(checkpoint)


if __name__ == "__main__":
    if (mode := Mode(sys.argv[1])) is Mode.TORCHRUN:
        _train_with_torchrun()
    else:
        _train_with_adaptrain(elastic=mode is Mode.ELASTIC)
