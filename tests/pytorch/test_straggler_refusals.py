"""What defer_stragglers cannot make right gets an error or a warning."""

import warnings
from unittest import mock

import pytest
import torch
from torch import nn, optim

import adaptrain.torch as hvd
from adaptrain._settings import Settings
from support.counting import STEPS, Counter, quarter
from support.lateness import Lateness, check_counts, mark


def edit_early(counter):
    counter.loss(0).backward()
    counter.weight.grad.data.clamp_(-0.5, 0.5)
    counter.optimizer.step()


def forget_to_clear(counter):
    for step in range(2):
        counter.loss(step).backward()
        counter.optimizer.step()


def make_a_sparse_gradient(counter):
    nn.functional.embedding(torch.tensor(0), counter.weight, sparse=True).sum().backward()
    counter.optimizer.step()


def share_parameters(counter):
    hvd.DistributedOptimizer(optim.SGD([counter.weight]))
    counter.plain_step(0)


def change_scalers(counter):
    for step in range(2):
        scaler = torch.amp.GradScaler("cpu")
        counter.optimizer.zero_grad()
        scaler.scale(counter.loss(step)).backward()
        counter.optimizer.synchronize()
        scaler.step(counter.optimizer)


def search_a_line(counter):
    lbfgs = hvd.DistributedOptimizer(optim.LBFGS([counter.weight]), defer_stragglers=True)
    lbfgs.step(lambda: counter.loss(0))


def freeze_differently(counter):
    pair = [nn.Parameter(torch.zeros(1), (hvd.rank() == 0) == first) for first in (True, False)]
    Counter(others=pair).plain_step(0)


def skip_a_step_and_assign_without_clearing(counter):
    for step in range(2):
        counter.weight.grad = torch.from_numpy(mark(STEPS, step))
        nn.utils.clip_grad_norm_([counter.weight], 1)


def defer_in_deterministic_mode(_):
    with mock.patch("adaptrain._recipe.settings", return_value=Settings(deterministic=True)):
        Counter()


REFUSALS = {
    "ADAPTRAIN_DETERMINISTIC": defer_in_deterministic_mode,
    "after a step that is skipped": skip_a_step_and_assign_without_clearing,
    "until optimizer.synchronize": edit_early,
    "call optimizer.zero_grad": forget_to_clear,
    "sparse_as_dense=True": make_a_sparse_gradient,
    "cannot share": share_parameters,
    "keep one scaler": change_scalers,
    "closure's loss": search_a_line,
    "trainable parameters differ": freeze_differently,
    "cannot stand in": lambda _: hvd.join(),
    "not Adasum": lambda _: Counter(op=hvd.Adasum),
    "leave out groups": lambda _: Counter(num_groups=2),
    "max_lag is 0": lambda _: Counter(max_lag=0),
    "max_lag is 1.5": lambda _: Counter(max_lag=1.5),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_made_right_is_refused(job, words):
    def worker():
        counter = Counter()
        with pytest.raises((RuntimeError, ValueError), match=words):
            REFUSALS[words](counter)
        hvd.barrier()

    job(worker)


def test_a_flush_refuses_until_a_rank_that_stopped_early_has_caught_up(job):
    def worker():
        counter, is_short = Counter(), hvd.rank() == 2
        for step in range(STEPS - is_short):
            counter.plain_step(step)
        with pytest.raises(hvd.HorovodInternalError, match="not taken the same steps"):
            counter.optimizer.flush()
        if is_short:
            counter.plain_step(STEPS - 1)
        counter.optimizer.flush()
        return counter.note()

    check_counts(job(worker), {})


def test_a_flush_notices_a_last_step_that_one_rank_has_not_applied(job):
    def worker():
        counter = Counter()
        counter.loss(0).backward()
        counter.optimizer.synchronize()
        if hvd.rank() != 2:
            counter.optimizer.step()
        with pytest.raises(hvd.HorovodInternalError, match="not taken the same steps"):
            counter.optimizer.flush()

    job(worker)


def test_a_change_that_a_flush_cannot_repeat_gets_a_warning(job):
    def worker():
        counter = Counter()
        counter.loss(0).backward()
        counter.optimizer.synchronize()
        quarter(counter.weight)
        with pytest.warns(RuntimeWarning, match="register_step_pre_hook"):
            counter.optimizer.step()
        assert counter.weight[0].tolist() == [0.25] * 3

    job(worker)


def test_replicas_that_differ_get_a_warning(job):
    def worker():
        counter = Counter()
        counter.weight.data += hvd.rank()
        with pytest.warns(RuntimeWarning, match="parameters differ between ranks"):
            counter.plain_step(0)

    job(worker)


def test_shutdown_warns_once_of_gradients_that_were_never_flushed(job, tmp_path):
    def worker():
        counters, lateness = [Counter(), Counter()], Lateness(tmp_path, {1: 2})
        for step in range(2):
            with lateness.step(step):
                for counter in counters:
                    counter.plain_step(step)
        hvd.barrier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hvd.shutdown()
        hvd.init()
        return [str(one.message) for one in caught]

    (message,) = job(worker)[2]

    assert "Rank 2" in message
    assert "optimizer.flush()" in message
