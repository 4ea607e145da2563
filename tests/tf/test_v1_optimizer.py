"""DistributedOptimizer around the optimizers of tf.compat.v1."""

import contextlib

import numpy as np
import pytest

from support.keras_training import check
from support.remote import hvd, tf


def loss_of(variables, inputs, targets):
    weight, table = variables
    rows = tf.gather(table, tf.cast(abs(inputs[:, 0]) * 2, tf.int32))
    return tf.reduce_mean((tf.tanh(inputs @ weight) + rows - targets) ** 2)


def make_variables(**options):
    values = (np.full([3, 2], 0.3, "float32"), np.eye(9, 2, dtype="float32"))
    return [tf.compat.v1.Variable(one, **options) for one in values]


def clipped(optimizer, loss, variables, step):
    gradients = [one for one, _ in optimizer.compute_gradients(loss, variables)]
    limited, _ = tf.clip_by_global_norm(list(map(tf.convert_to_tensor, gradients)), 0.3)
    return optimizer.apply_gradients(zip(limited, variables, strict=True), step)


WAYS = {
    "minimize": lambda one, loss, variables, step: one.minimize(loss, step, variables),
    "clipped": clipped,
    "own gradients": lambda one, loss, variables, step: one.apply_gradients(
        zip(tf.gradients(loss, variables), variables, strict=True), step
    ),
}


@contextlib.contextmanager
def control_flow(is_v2):
    """The old kind of variable needs the old kind of branch."""
    if not is_v2:
        tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def batches(run, passes):
    """One process gets a step's passes as one batch."""
    if run.distributed:
        return list(map(run.batch, range(3 * passes)))
    return list(zip(*(np.split(part, 3) for part in run.data(3 * passes)), strict=True))


@pytest.mark.parametrize(
    ("way", "passes", "resource"),
    [*((way, 1, True) for way in WAYS), ("minimize", 2, False), ("clipped", 2, True)],
)
def test_a_session_matches_one_process(job, way, passes, resource):
    def scenario(run):
        v1 = tf.compat.v1
        with control_flow(is_v2=resource), tf.Graph().as_default(), v1.Session() as session:
            variables, step = make_variables(use_resource=resource), v1.train.create_global_step()
            fed = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.float32, [None, 2])
            optimizer = run.wrap(
                hvd.DistributedOptimizer,
                v1.train.AdamOptimizer(0.1),
                backward_passes_per_step=passes,
                average_aggregated_gradients=True,
            )
            train = WAYS[way](optimizer, loss_of(variables, *fed), variables, step)
            session.run(v1.global_variables_initializer())
            for batch in batches(run, passes):
                session.run(train, dict(zip(fed, batch, strict=True)))
            assert session.run(step) == 3 * (passes if run.distributed else 1)
            assert optimizer.get_slot_names() == ["m", "v"]
            assert len(optimizer.variables()) == 6
            return session.run([*variables, optimizer.get_slot(variables[0], "m")])

    check(job, scenario, 1e-5)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_summed_passes_match_one_process_without_a_session(job, mode):
    def scenario(run):
        variables = make_variables()
        plain = tf.compat.v1.train.MomentumOptimizer(0.1 if run.distributed else 0.2, 0.9)
        optimizer = run.wrap(hvd.DistributedOptimizer, plain, backward_passes_per_step=2)

        def step(*batch):
            optimizer.minimize(lambda: loss_of(variables, *batch), var_list=variables)

        step = tf.function(step) if mode == "function" else step
        for batch in batches(run, 2):
            step(*batch)
        return variables

    check(job, scenario)


def test_adasum_adds_up_orthogonal_steps_and_averages_equal_ones(job):
    def values():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            apart, alike, own = (tf.compat.v1.Variable(tf.ones([3])) for _ in range(3))
            plain = tf.compat.v1.train.GradientDescentOptimizer(0.5)
            optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum)
            optimizer.register_local_var(own)
            train = optimizer.minimize(apart[hvd.rank()] + alike[0] + own[hvd.rank()])
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(train)
            return [one.tolist() for one in session.run([apart, alike, own[0]])]

    assert job(values) == [[[0.5] * 3, [0.5, 1, 1], own] for own in (0.5, 1, 1)]
