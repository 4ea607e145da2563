"""Trains a small CNN on scikit-learn's digits, in a gradient-tape loop.

adaptrun -np 2 python examples/tensorflow_digits.py
"""

import argparse

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import adaptrain.tensorflow as hvd


def load_data() -> tuple[tf.data.Dataset, tf.data.Dataset]:
    digits = load_digits()
    images, labels = digits.images[..., None].astype("float32") / 16, digits.target
    train, test = (
        tf.data.Dataset.from_tensor_slices((images[part], labels[part]))
        for part in train_test_split(range(len(labels)), stratify=labels, random_state=0)
    )
    return train, test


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


def accuracy(model: keras.Model, data: tf.data.Dataset) -> float:
    """Each rank tests its share of the images, and the counts are added up."""
    images, labels = data.shard(hvd.size(), hvd.rank()).batch(len(data)).get_single_element()
    correct = tf.math.count_nonzero(tf.argmax(model(images), axis=1) == labels)
    counts = hvd.allreduce(tf.stack([correct, len(labels)]), op=hvd.Sum, name="counts")
    return int(counts[0]) / int(counts[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    parser.add_argument("--lr", type=float, default=0.005, help="at the start")
    args = parser.parse_args()

    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    train_data, test_data = load_data()
    # Shares differ by an image, but every rank must take the same number of steps.
    share, batch_size = len(train_data) // hvd.size(), max(1, args.batch_size // hvd.size())
    batches = train_data.shard(hvd.size(), hvd.rank()).shuffle(len(train_data)).take(share)
    batches = batches.batch(min(batch_size, share), drop_remainder=True)

    model = build_model()
    schedule = keras.optimizers.schedules.CosineDecay(args.lr, args.epochs * len(batches))
    optimizer = keras.optimizers.AdamW(schedule)
    optimizer.build(model.trainable_variables)
    hvd.broadcast_variables([*model.variables, *optimizer.variables], root_rank=0)

    @tf.function  # type: ignore[untyped-decorator]
    def train_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    progress = trange(args.epochs, unit="epoch", disable=hvd.rank() != 0)
    for _ in progress:
        loss = tf.reduce_mean([train_step(images, labels) for images, labels in batches])
        progress.set_postfix(loss=float(hvd.allreduce(loss, name="loss")))

    test_accuracy = accuracy(model, test_data)
    if hvd.rank() == 0:
        print(f"Test accuracy: {test_accuracy:.2%}")


if __name__ == "__main__":
    main()
