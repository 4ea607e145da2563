"""Trains a small CNN on scikit-learn's digits: adaptrun -np 2 python examples/pytorch_digits.py"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import trange

import adaptrain.torch as hvd


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), stratify=digits.target, random_state=0)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    """Each rank tests its share of the images, and the counts are added up."""
    model.eval()
    images, labels = data[hvd.rank() :: hvd.size()]
    correct = (model(images).argmax(dim=1) == labels).sum()
    counts = hvd.allreduce(torch.tensor([correct, len(labels)]), op=hvd.Sum, name="counts")
    return int(counts[0]) / int(counts[1])


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--lr", type=float, default=0.01, help="at its peak")
    parser.add_argument(
        "--defer-stragglers", action="store_true", help="do not wait for late ranks"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def train(model: nn.Module, data: TensorDataset, args: argparse.Namespace) -> None:
    sampler: DistributedSampler[int] = DistributedSampler(
        data, hvd.size(), hvd.rank(), seed=args.seed
    )
    loader = DataLoader(data, max(1, args.batch_size // hvd.size()), sampler=sampler)

    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()),
        named_parameters=model.named_parameters(),
        defer_stragglers=args.defer_stragglers,
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    progress = trange(args.epochs, unit="epoch", disable=hvd.rank() != 0)
    for epoch in progress:
        sampler.set_epoch(epoch)
        total_loss = torch.zeros(())
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            scheduler.step()
            total_loss += loss.detach()
        progress.set_postfix(loss=hvd.allreduce(total_loss / len(loader), name="loss").item())
    optimizer.flush()  # type: ignore[attr-defined]


def main() -> None:
    args = parse_arguments()
    hvd.init()
    torch.manual_seed(args.seed * hvd.size() + hvd.rank())
    torch.set_num_threads(1)

    train_data, test_data = load_data()
    model = build_model()
    train(model, train_data, args)

    test_accuracy = accuracy(model, test_data)
    if hvd.rank() == 0:
        print(f"Test accuracy: {test_accuracy:.2%}")


if __name__ == "__main__":
    main()
