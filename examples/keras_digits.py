"""Trains a small CNN on scikit-learn's digits: adaptrun -np 2 python examples/keras_digits.py

Set KERAS_BACKEND to tensorflow or torch.
"""

import argparse

import horovod.keras as hvd  # type: ignore[import-not-found]
import keras
import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Data = tuple[NDArray[np.float32], NDArray[np.int64]]


def load_data() -> tuple[Data, Data]:
    digits = load_digits()
    images, labels = digits.images[..., None].astype(np.float32) / 16, digits.target
    train, test = train_test_split(range(len(labels)), stratify=labels, random_state=0)
    return (images[train], labels[train]), (images[test], labels[test])


def own_share(data: Data) -> Data:
    """As long on every rank, so that all take the same number of steps and weigh the same."""
    images, labels = data
    own = slice(hvd.rank(), len(labels) - len(labels) % hvd.size(), hvd.size())
    return images[own], labels[own]


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(10),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--warmup-epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.003, help="for one rank")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    train_data, test_data = map(own_share, load_data())

    # An Average of N batches bears N times the rate, once the warm-up has led up to it.
    rate = args.lr * hvd.size()
    model = build_model()
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(rate)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    history = model.fit(
        *train_data,
        batch_size=args.batch_size,
        epochs=args.epochs,
        validation_data=test_data,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            # Before any callback that reads the metrics.
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=args.warmup_epochs),
            hvd.callbacks.LearningRateScheduleCallback(
                rate, lambda epoch: 0.75 ** (epoch - args.warmup_epochs), args.warmup_epochs
            ),
        ],
        verbose=2 if hvd.rank() == 0 else 0,
    )
    if hvd.rank() == 0:
        print(f"Test accuracy: {history.history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
