"""Runs TensorFlow code in one of its modes of execution. Only a job's ranks call it."""


def evaluate(mode, build):
    import tensorflow as tf

    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(build())
    function = build if mode == "eager" else tf.function(build, jit_compile=mode == "xla")
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), function())
