"""Measures images per second on random data, with the flags of Horovod's synthetic benchmark.

adaptrun -np 2 python examples/benchmarks/tensorflow_synthetic.py --model MobileNet --batch-size 8
"""

import argparse
import inspect
import statistics
import time

import keras
import tensorflow as tf

import adaptrain.tensorflow as hvd

CLASSES = 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="ResNet50", help="any of keras.applications, in either case")
    add("--batch-size", type=int, default=32, help="images on each rank")
    add("--image-size", type=int, default=224, help="their height and width")
    add("--num-warmup-batches", type=int, default=10, help="batches before the clock starts")
    add("--num-batches-per-iter", type=int, default=10, help="batches in one measurement")
    add("--num-iters", type=int, default=10, help="measurements")
    add("--fp16-allreduce", action="store_true", help="send gradients as float16")
    add("--use-adasum", action="store_true", help="combine the ranks' gradients with Adasum")
    add("--no-cuda", action="store_true", help="no effect: training is on the CPU")
    args = parser.parse_args()
    for name in ("batch_size", "image_size", "num_batches_per_iter", "num_iters"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return args


def build_model(name: str, image_size: int) -> keras.Model:
    builders = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    build = next((builders[known] for known in builders if known.lower() == name.lower()), None)
    if build is None:
        raise SystemExit(f"--model {name} is none of {', '.join(builders)}")
    try:
        return build(weights=None, input_shape=(image_size, image_size, 3), classes=CLASSES)
    except ValueError as error:
        raise SystemExit(f"--model {name} with --image-size {image_size}: {error}") from None


def report(line: str) -> None:
    if hvd.rank() == 0:
        print(line, flush=True)


def main() -> None:
    args = parse_arguments()
    hvd.init()
    tf.config.set_visible_devices([], "GPU")
    model = build_model(args.model, args.image_size)
    hvd.broadcast_variables(model.variables, root_rank=0)
    # An Average of N batches bears N times the rate. Adasum finds its own scale.
    optimizer = keras.optimizers.SGD(0.01 * (1 if args.use_adasum else hvd.size()))
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    op = hvd.Adasum if args.use_adasum else hvd.Average
    images = tf.random.normal((args.batch_size, args.image_size, args.image_size, 3))
    labels = tf.random.uniform((args.batch_size,), maxval=CLASSES, dtype=tf.int64)

    @tf.function  # type: ignore[untyped-decorator]
    def train_step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                labels, model(images, training=True)
            )
            loss = tf.reduce_mean(losses)
        distributed = hvd.DistributedGradientTape(tape, compression=compression, op=op)
        variables = model.trainable_variables
        optimizer.apply(distributed.gradient(loss, variables), variables)

    def train(batches: int) -> None:
        for _ in range(batches):
            train_step(images, labels)

    report(f"Model: {args.model}\nBatch size: {args.batch_size}\nNumber of CPUs: {hvd.size()}")
    # The first step traces the function, so it is never timed.
    train(max(1, args.num_warmup_batches))
    speeds = []
    for iteration in range(args.num_iters):
        start = time.perf_counter()
        train(args.num_batches_per_iter)
        speeds.append(args.batch_size * args.num_batches_per_iter / (time.perf_counter() - start))
        report(f"Iter #{iteration}: {speeds[-1]:.1f} img/sec per CPU")

    # The range that holds 95% of measurements, if they are normally distributed.
    mean, spread, ranks = statistics.fmean(speeds), 1.96 * statistics.pstdev(speeds), hvd.size()
    report(f"Img/sec per CPU: {mean:.1f} +-{spread:.1f}")
    report(f"Total img/sec on {ranks} CPU(s): {ranks * mean:.1f} +-{ranks * spread:.1f}")


if __name__ == "__main__":
    main()
