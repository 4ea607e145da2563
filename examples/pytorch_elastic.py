"""Trains the digits CNN while ranks come and go.

adaptrun -np 3 --min-np 1 -H localhost:3 python examples/pytorch_elastic.py
"""

import argparse
import os

import torch
from pytorch_digits import accuracy, build_model, load_data
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import adaptrain.torch as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--batches-per-commit", type=int, default=1)
    args = parser.parse_args()
    if args.batches_per_commit < 1:
        parser.error("--batches-per-commit must be at least 1")
    return args


@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState,
    data: TensorDataset,
    test_data: TensorDataset,
    args: argparse.Namespace,
) -> float:
    """Starts again from the top whenever the ranks change, so it keeps its place in `state`."""
    print(f"Process {os.getpid()} is rank {hvd.rank()} of {hvd.size()}.")
    batch_size = max(1, args.batch_size // hvd.size())
    loader = DataLoader(data, batch_size, sampler=state.sampler)
    while state.sampler.epoch < args.epochs:
        state.model.train()
        for index, (images, labels) in enumerate(loader):
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            state.optimizer.step()
            state.sampler.record_batch(index, batch_size)
            if (index + 1) % args.batches_per_commit == 0:
                state.commit()
        state.scheduler.step()
        state.sampler.set_epoch(state.sampler.epoch + 1)
        state.commit()
        if hvd.rank() == 0:
            print(f"Epoch {state.sampler.epoch} of {args.epochs} is done.")
    # In here, since it makes a collective call, which can fail like any other.
    return accuracy(state.model, test_data)


def main() -> None:
    args = parse_arguments()
    hvd.init()
    torch.manual_seed(hvd.rank())
    torch.set_num_threads(1)

    train_data, test_data = load_data()
    model = build_model()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), args.lr), named_parameters=model.named_parameters()
    )
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs),
        sampler=hvd.elastic.ElasticSampler(train_data),
    )
    test_accuracy = train(state, train_data, test_data, args)
    if hvd.rank() == 0:
        print(f"Test accuracy: {test_accuracy:.2%}")


if __name__ == "__main__":
    main()
