"""With defer_stragglers, each gradient is applied once, and replicas stay the same."""

import copy
import math
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import adaptrain.torch as hvd
from adaptrain import _arrays
from support.counting import STEPS, Counter, all_but, quarter
from support.lateness import Lateness, check_counts, mark
from support.training import Trainer

# The last step leaves a gradient for the flush.
LATE = {1: 2, 3: 2}


OPTIONS = {
    "Sum": {},
    "Average": {"op": hvd.Average},
    "predivided": {"op": hvd.Average, "gradient_predivide_factor": 4.0},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "complex64": {"dtype": torch.complex64},
    "compressed": {"compression": hvd.Compression.bf16},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_late_gradient_is_applied_once_with_its_full_weight(job, tmp_path, options):
    check_counts(job(lambda: Counter(**options).train(tmp_path, LATE)), LATE)


def test_any_rank_may_be_the_late_one(job, tmp_path):
    late = {1: 0, 2: 1, 3: 2}
    check_counts(job(lambda: Counter().train(tmp_path, late)), late)


def test_the_others_wait_for_a_rank_that_is_max_lag_steps_behind(job, tmp_path):
    def worker():
        counter, lateness = Counter(max_lag=2), Lateness(tmp_path, {})
        for step in range(STEPS):
            if hvd.rank() == 2 and step == 1:
                lateness.await_others(2)
            if hvd.rank() == 2 and step == 3:
                time.sleep(0.3)  # Far past the break-even.
                assert not any(lateness.others_finished(3))
            with lateness.step(step):
                counter.plain_step(step)
            counter.note()
        counter.optimizer.flush()
        return counter.note()

    histories = job(worker)

    check_counts(histories, {1: 2, 2: 2})
    assert [one[:, 2].sum() for one in histories[0]] == [1, 1, 1, 4, 4]


def accumulate(counter, step):
    counter.optimizer.zero_grad()
    for _ in range(passes := 2 ** hvd.rank()):
        (counter.loss(step) / passes).backward()
    counter.optimizer.step()


def synchronize_and_edit(counter, step):
    if step == 0:
        counter.optimizer.register_step_pre_hook(lambda *_: quarter(counter.weight))
    counter.optimizer.zero_grad()
    (4 * counter.loss(step)).backward()
    counter.optimizer.synchronize()
    with counter.optimizer.skip_synchronize():
        counter.optimizer.step()


def clip_values(counter, step):
    counter.optimizer.zero_grad()
    (5 * counter.loss(step)).backward()
    nn.utils.clip_grad_value_(counter.weight, 1)
    counter.optimizer.step()


def clip_and_clear_within_the_step(counter, step):
    def clip(*_):
        nn.utils.clip_grad_value_(counter.weight, 1)

    if step == 0:
        counter.optimizer.register_step_pre_hook(clip)
        counter.optimizer.register_step_post_hook(lambda *_: counter.optimizer.zero_grad())
    (5 * counter.loss(step)).backward()
    counter.optimizer.step()


def use_a_closure(counter, step):
    counter.optimizer.zero_grad()
    counter.optimizer.step(lambda: counter.loss(step).backward())


def assign(counter, step):
    counter.weight.grad = -torch.from_numpy(mark(STEPS, step))
    counter.optimizer.step()


def discard_a_pass_and_clear_in_place(counter, step):
    """As a discriminator sees it, when its module's zero_grad() is used."""
    counter.weight.sum().backward()
    counter.weight.grad.zero_()
    counter.loss(step).backward()
    counter.optimizer.step()


@pytest.mark.parametrize(
    "loop",
    [
        accumulate,
        synchronize_and_edit,
        clip_values,
        clip_and_clear_within_the_step,
        use_a_closure,
        assign,
        discard_a_pass_and_clear_in_place,
    ],
)
def test_a_loop_counts_each_gradient_once(job, tmp_path, loop):
    def worker():
        counter = Counter(backward_passes_per_step=2 if loop is accumulate else 1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return counter.train(tmp_path, LATE, lambda step: loop(counter, step))

    check_counts(job(worker), LATE)


def test_a_rank_with_no_batch_still_hands_in_what_it_keeps(job, tmp_path):
    def worker():
        counter = Counter(max_lag=1)

        def take_step(step):
            counter.optimizer.zero_grad()
            if hvd.rank() != 2 or step < 2:
                counter.loss(step).backward()
            counter.optimizer.step()

        return counter.train(tmp_path, {1: 2}, take_step)

    histories = job(worker)

    check_counts(histories, {1: 2}, all_but((2, 2), (3, 2)))
    assert histories[0][2][1, 2] == 1


def test_clipping_sees_the_reduced_gradient(job):
    def worker():
        counter = Counter()
        counter.loss(0).backward()
        norm = nn.utils.clip_grad_norm_([counter.weight], 1.0)
        counter.optimizer.step()
        counter.optimizer.flush()
        assert_close(norm.item(), math.sqrt(3))
        assert_close(counter.weight[0], torch.full([3], 1 / math.sqrt(3)))

    job(worker)


@pytest.mark.parametrize("synchronizes", [False, True])
@pytest.mark.parametrize(
    ("overflow", "lost"),
    [(None, []), (1, [(1, 2)]), (2, [2])],
    ids=["finite", "while left out", "while keeping"],
)
def test_a_kept_gradient_follows_the_loss_scale(job, tmp_path, synchronizes, overflow, lost):
    def worker():
        counter = Counter(max_lag=1)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)

        def take_step(step):
            counter.weight.grad = None
            factor = math.inf if (step, hvd.rank()) == (overflow, 2) else 1
            scaler.scale(counter.loss(step) * factor).backward()
            if synchronizes:
                counter.optimizer.synchronize()
            scaler.step(counter.optimizer)
            scaler.update()

        return counter.train(tmp_path, {1: 2}, take_step), scaler.get_scale()

    histories, scales = zip(*job(worker), strict=True)

    check_counts(histories, {1: 2}, all_but(*lost))
    assert set(scales) == {16 if overflow == 2 else 64}


@pytest.mark.parametrize(("bad_step", "lost"), [(2, [2]), (1, [(1, 2), 2])])
def test_a_step_that_the_program_skips_poisons_no_later_one(job, tmp_path, bad_step, lost):
    def worker():
        counter = Counter(max_lag=1)

        def take_step(step):
            counter.optimizer.zero_grad()
            (
                counter.loss(step) * (math.nan if (step, hvd.rank()) == (bad_step, 2) else 1)
            ).backward()
            if nn.utils.clip_grad_norm_([counter.weight], 100).isfinite():
                counter.optimizer.step()

        return counter.train(tmp_path, {1: 2}, take_step)

    check_counts(job(worker), {1: 2}, all_but(*lost))


def test_parameters_may_be_unused_frozen_or_added_while_a_gradient_is_kept(job, tmp_path):
    def worker():
        rare, unused, thawed, added = (nn.Parameter(torch.zeros(2).double()) for _ in range(4))
        counter = Counter(others=[thawed.requires_grad_(False), rare, unused], max_lag=1)
        had_gradient = []

        def take_step(step):
            if step == 2:
                rare.requires_grad_(False)
                thawed.requires_grad_(True)
                counter.optimizer.add_param_group({"params": [added]})
            counter.optimizer.zero_grad()
            loss = counter.loss(step) - (rare.sum() if (step, hvd.rank()) == (1, 2) else 0)
            (loss - (thawed + added).sum() if step >= 2 else loss).backward()
            counter.optimizer.step()
            had_gradient.append(rare.grad is not None)
            assert unused.grad is None

        history = counter.train(tmp_path, {1: 2}, take_step)
        assert had_gradient == [False, False, True, False]
        assert [one[0].item() for one in (rare, unused, thawed, added)] == [1, 0, 6, 6]
        return history

    check_counts(job(worker), {1: 2})


def test_sparse_gradients_travel_as_dense_ones(job, tmp_path):
    def worker():
        counter = Counter(sparse_as_dense=True)

        def take_step(step):
            counter.optimizer.zero_grad()
            row = nn.functional.embedding(torch.tensor(step), counter.weight, sparse=True)
            (-row[hvd.rank()]).backward()
            counter.optimizer.step()

        return counter.train(tmp_path, LATE, take_step)

    check_counts(job(worker), LATE)


def test_two_optimizers_keep_their_own_gradients(job, tmp_path):
    def worker():
        first, second = Counter(), Counter()

        def take_step(step):
            first.optimizer.zero_grad()
            second.optimizer.zero_grad()
            (first.loss(step) + 2 * second.loss(step)).backward()
            first.optimizer.step()
            second.optimizer.step()
            second.note()

        history = first.train(tmp_path, LATE, take_step)
        second.optimizer.flush()
        return history, second.note()

    firsts, seconds = zip(*job(worker), strict=True)

    check_counts(firsts, LATE)
    check_counts(seconds, LATE, 2)


def test_a_process_set_defers_among_its_members(job, tmp_path):
    def worker():
        pair = hvd.add_process_set([1, 2])
        late = LATE if pair.included() else {}
        history = Counter(process_set=pair).train(tmp_path, late, ranks=[1, 2])
        hvd.remove_process_set(pair)
        return history

    outsider, *members = job(worker)

    check_counts(members, LATE, all_but(np.s_[:, 0]))
    check_counts([outsider], {}, 1 - all_but(np.s_[:, 0]))


def test_a_model_with_a_scheduler_and_a_checkpoint_stays_the_same_on_all_ranks(job, tmp_path):
    def worker():
        trainer = Trainer(True, hvd.Average, {"defer_stragglers": True, "max_lag": STEPS})
        optimizer, lateness = trainer.sgd(), Lateness(tmp_path, LATE)
        scheduler, states = optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
        for step in range(STEPS + 1):
            with lateness.step(step), warnings.catch_warnings():
                warnings.simplefilter("error")
                if step < STEPS:
                    optimizer.zero_grad()
                    trainer.backward(step, lambda x, rank: trainer.model(x, rank))
                    optimizer.step()
                    scheduler.step()
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                else:
                    optimizer.flush()
            weights = nn.utils.parameters_to_vector(trainer.model.parameters())
            states.append(weights.detach().numpy().tobytes())
        return states

    first, *others = job(worker)

    assert all(one == first for one in others)
    assert len(set(first)) == STEPS + 1


def test_a_compiled_step_defers_too(job, tmp_path):
    def worker():
        counter = Counter()

        @torch.compile(backend="eager")
        def update():
            nn.utils.clip_grad_norm_([counter.weight], 100)
            counter.optimizer.step()

        def take_step(step):
            counter.optimizer.zero_grad()
            counter.loss(step).backward()
            update()

        return counter.train(tmp_path, LATE, take_step)

    check_counts(job(worker), LATE)


def test_a_flush_leaves_out_a_gradient_that_is_not_finite(job, tmp_path):
    def worker():
        counter = Counter()

        def take_step(step):
            counter.optimizer.zero_grad()
            (counter.loss(step) * (math.nan if (step, hvd.rank()) == (3, 2) else 1)).backward()
            counter.optimizer.step()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = counter.train(tmp_path, {3: 2}, take_step)
        assert ["not finite" in str(one.message) for one in caught] == [True] * (hvd.rank() == 2)
        assert np.isfinite(history).all()
        return history[-1]

    for counts in job(worker):
        assert counts[:, :2].all()
        assert counts[:, 2].tolist()[::3] == [1, 0]


def test_a_flush_with_nothing_kept_takes_no_step(job):
    def worker():
        counter = Counter()
        counter.plain_step(0)
        steps = []
        counter.optimizer.register_step_post_hook(lambda *_: steps.append(1))
        counter.optimizer.flush()
        assert not steps

    job(worker)


def test_a_copy_defers_too(job, tmp_path):
    check_counts(job(lambda: copy.deepcopy(Counter()).train(tmp_path, LATE)), LATE)


def test_clipping_sees_the_reduced_gradient_after_a_step_that_raised(job):
    def worker():
        counter = Counter()
        counter.loss(0).backward()
        hook = counter.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with hook, pytest.raises(ZeroDivisionError):
            counter.optimizer.step()
        counter.optimizer.zero_grad()
        if hvd.rank() != 2:
            counter.loss(1).backward()
        norm = nn.utils.clip_grad_norm_([counter.weight], 0.1)
        counter.optimizer.step()
        counter.optimizer.flush()
        return norm.item(), counter.weight.detach().numpy().tobytes()

    assert len(set(job(worker))) == 1


def test_ranks_may_join_after_a_flush_and_then_go_on(job):
    def worker():
        counter = Counter(others=[nn.Parameter(torch.full([1], float(one))) for one in range(37)])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(1 if hvd.rank() == 2 else 2):
                counter.plain_step(step)
                counter.optimizer.flush()
            hvd.join()
            for step in range(2, STEPS):
                counter.plain_step(step)
            counter.optimizer.flush()
        return counter.note()

    check_counts(job(worker), {}, all_but((1, 2)))


def test_a_call_with_no_contributor_is_a_step_with_gradients_of_zero(job):
    """So it is when a job carries on without the only rank that was on time."""

    def worker():
        counter, scaler = Counter(), torch.amp.GradScaler("cpu")
        arrays = _arrays.arrays
        route = arrays._route
        for step in range(2):
            counter.optimizer.zero_grad()
            if step == 0:
                scaler.scale(counter.loss(step)).backward()
            with mock.patch.object(arrays, "_route", lambda tally, n=step: route(tally * (1 - n))):
                scaler.step(counter.optimizer)
            scaler.update()
        counter.optimizer.flush()
        return counter.weight.grad.any().item(), counter.weight.sum().item()

    assert job(worker) == [(False, 3)] * 3
