"""Training steps on a residual MLP, checked against one process on the combined batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn

from adaptrain.launch._bench.cases import Case
from adaptrain.launch._bench.worker import mlp

Batch = tuple[torch.Tensor, torch.Tensor]
Distribute = Callable[[nn.Module, torch.optim.Optimizer], tuple[nn.Module, torch.optim.Optimizer]]


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.LayerNorm(mlp.WIDTH),
            nn.Linear(mlp.WIDTH, mlp.HIDDEN),
            nn.GELU(),
            nn.Linear(mlp.HIDDEN, mlp.WIDTH),
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.branch(features)
        return features + change


def build_model(blocks: int = mlp.BLOCKS) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(_Residual() for _ in range(blocks)), nn.Linear(mlp.WIDTH, mlp.CLASSES))


class Training:
    """Every round starts from the same weights and takes the same batches.

    One reference then serves all rounds and all contenders, which are thus compared with each
    other too. Rank 0 is checked against it, and the other ranks against rank 0, by their digests.
    """

    def __init__(self, case: Case, rank: int, size: int, distribute: Distribute) -> None:
        self._rank, self._size = rank, size
        self._steps = case.lead_in + case.calls
        self._defers = case.defers_stragglers
        self._rate = mlp.DEFERRING_LEARNING_RATE if self._defers else mlp.LEARNING_RATE
        self._model = build_model()
        self._initial = _copy_weights(self._model)
        self._wrapped, self._optimizer = distribute(
            self._model, _optimizer(self._model, self._rate)
        )
        # DDP keeps no gradients back.
        self._flush = getattr(self._optimizer, "flush", None) if self._defers else None
        self._batches = [draw_batch(step, [rank]) for step in range(self._steps)]
        self._remaining = iter(self._batches)

    def refill(self, number: int) -> None:
        self._model.load_state_dict(self._initial)
        self._remaining = iter(self._batches)

    def call(self) -> None:
        batch = next(self._remaining)
        take_step(self._wrapped, self._optimizer, batch)
        if self._flush and batch is self._batches[-1]:
            self._flush()

    def fault(self) -> str | None:
        if self._rank != 0:
            return None
        reference = _reference(self._steps, self._size, self._rate)
        weights = (_as_arrays(self._initial), self._weights(), reference)
        if self._defers:
            return mlp.deferred_update_fault(*weights, self._steps * self._size)
        return mlp.update_fault(*weights)

    def digest(self) -> str:
        return mlp.digest_of(self._weights())

    def _weights(self) -> mlp.Weights:
        return _as_arrays(self._model.state_dict())


def _optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=rate)


def draw_batch(step: int, ranks: Iterable[int]) -> Batch:
    generators = [torch.Generator().manual_seed(mlp.batch_seed(rank, step)) for rank in ranks]
    features = [torch.randn(mlp.BATCH, mlp.WIDTH, generator=one) for one in generators]
    labels = [torch.randint(mlp.CLASSES, (mlp.BATCH,), generator=one) for one in generators]
    return torch.cat(features), torch.cat(labels)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    features, labels = batch
    optimizer.zero_grad()
    torch.autograd.backward(nn.functional.cross_entropy(model(features), labels))
    optimizer.step()


def _copy_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: weights.clone() for name, weights in model.state_dict().items()}


def _as_arrays(tensors: dict[str, torch.Tensor]) -> mlp.Weights:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@functools.cache
def _reference(steps: int, size: int, rate: float) -> mlp.Weights:
    model = build_model()
    optimizer = _optimizer(model, rate)
    for step in range(steps):
        take_step(model, optimizer, draw_batch(step, range(size)))
    return _as_arrays(model.state_dict())
