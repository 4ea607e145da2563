"""With --carry-on, survivors train as one process would that stops seeing the lost rank's data."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

import adaptrain.torch as hvd
from adaptrain.torch.distributed import allreduce_hook
from support.deaths import VOTE, die, die_before
from support.lateness import Lateness
from support.one_process import add_embedding
from support.training import EITHER_OP, Trainer


class MortalTrainer(Trainer):
    def __init__(self, distributed, op, options):
        super().__init__(distributed, op, options)
        self.op, self.live = op, list(range(hvd.size()))

    def lose(self, victim, *point):
        """The victim dies at once, or before a call. Its gradients from here on do not count."""
        self.live.remove(victim)
        if not self.distributed:
            self.ranks = self.live
            self.share = 1 / len(self.live) if self.op == hvd.Average else 1
        elif hvd.rank() == victim:
            die_before(*point) if point else die()


def compare(scenario, op, options):
    outcomes = []
    for distributed in (True, False):
        trainer = MortalTrainer(distributed, op, options)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scenario(trainer)
        outcomes.append(trainer.model.state_dict())
    assert_close(*outcomes, rtol=0, atol=1e-10)
    return b"".join(one.numpy().tobytes() for one in outcomes[0].values())


@pytest.fixture
def check(mortal_job):
    def run(scenario, deaths, op=hvd.Average, survivors=2, **options):
        flags = f"--carry-on -np {deaths + survivors}"
        first, *others = mortal_job(flags, deaths, compare, scenario, op, options)
        assert others == [first] * (survivors - 1)

    return run


@EITHER_OP
def test_a_rank_may_be_lost_at_any_call_of_a_step_that_adds_to_reduced_gradients(check, op):
    # The first rank decides the buckets, and in a Sum it alone adds what ranks have in common.
    points = [("bucket.1",), ("sparse.0",), (VOTE,), ("bucket.1",), ("census",)]

    def scenario(trainer):
        _, forward = add_embedding(trainer)
        optimizer = trainer.wrap(optim.SGD(trainer.model.parameters(), lr=0.001))
        for victim, point in enumerate(points):
            optimizer.zero_grad()
            if victim:  # The very first buckets leave only after the census.
                trainer.backward(2 * victim, forward)
            trainer.lose(victim, *point)
            trainer.backward(2 * victim + 1, forward)
            nn.utils.clip_grad_value_(trainer.model.stem.parameters(), 0.05)
            optimizer.step()

    check(scenario, len(points), op)


def test_a_lost_ranks_gradient_counts_once_it_is_reduced_and_not_before(check):
    def scenario(trainer):
        optimizer = trainer.sgd()
        trainer.backward(0)
        trainer.backward(1)
        trainer.lose(2, VOTE)
        optimizer.step()
        optimizer.zero_grad()
        trainer.lose(0, "census")
        for batch in (2, 3):  # The head that only the victim has used gets no weight decay.
            trainer.backward(batch, lambda x, rank: trainer.model(x, 2 if rank == 0 else 0))
        optimizer.step()
        trainer.train(optimizer, steps=2)

    check(scenario, 2, survivors=1, backward_passes_per_step=2)


def test_a_rank_with_no_batch_helps_with_a_round_in_which_another_is_lost(check):
    def scenario(trainer):
        optimizer = trainer.sgd()
        trainer.lose(0, "bucket.0")
        for batch in range(2):
            optimizer.zero_grad()
            trainer.backward(batch, lambda x, rank: None if rank == 1 else trainer.model(x))
            if trainer.distributed:
                hvd.barrier()
            optimizer.step()

    check(scenario, 1)


@EITHER_OP
def test_edits_that_differ_are_reduced_among_those_who_are_left(check, op):
    def scenario(trainer):
        optimizer, bias = trainer.sgd(), trainer.model.stem.bias
        for victim, point in enumerate([("edits", 2), ("edited",)]):
            optimizer.zero_grad()
            trainer.backward(victim)
            trainer.lose(victim, *point)
            bias.grad += sum(rank * trainer.share for rank in trainer.ranks)
            optimizer.step()

    check(scenario, 2, op)


@EITHER_OP
def test_a_joined_rank_still_counts_and_a_lost_one_does_not(check, op):
    def scenario(trainer):
        optimizer = trainer.sgd()

        def forward(x, rank):
            return None if rank == 3 else trainer.model(x)

        trainer.train(optimizer, steps=1)
        if trainer.ranks != [3]:
            optimizer.zero_grad()
            trainer.backward(1, forward)
            trainer.lose(0, "census")
            trainer.backward(2, forward)
            optimizer.step()
        # Ranks 1 and 2 are level, so either may be the source of the copy.
        if trainer.distributed:
            assert hvd.join() in (1, 2)
        trainer.train(optimizer, steps=1)

    check(scenario, 1, op, survivors=3)


@pytest.mark.parametrize("point", [r"optimizer\.join$", r"\d\.join\.3$"], ids=["report", "copy"])
def test_join_takes_the_next_best_replica_if_the_best_is_lost(mortal_job, point):
    def worker():
        weights = [nn.Parameter(torch.zeros(2)) for _ in range(4)]
        optimizer = hvd.DistributedOptimizer(optim.SGD(weights, lr=1), op=hvd.Sum)
        for _ in range([3, 2, 1][hvd.rank()]):
            optimizer.zero_grad()
            (-sum(weights).sum()).backward()
            optimizer.step()
        if hvd.rank() == 0:
            die_before(point)
        last = hvd.join()
        return hvd.broadcast_object(hvd.rank(), last), torch.stack(weights).unique().tolist()

    assert mortal_job("--carry-on -np 3", 1, worker) == [(1, [5])] * 2


def test_batch_norm_counts_the_samples_that_it_has_summed(mortal_job):
    def worker():
        layer, plain = hvd.SyncBatchNorm(2).double(), nn.BatchNorm1d(2).double()
        torch.manual_seed(0)
        batches = [
            torch.randn(2 + rank, 2).double().add(rank).requires_grad_() for rank in range(3)
        ]
        own = batches[hvd.rank()].detach().requires_grad_()
        if hvd.rank() == 0:
            die_before("moments")
        layer(own).pow(3).sum().backward()
        plain(torch.cat(batches[1:])).pow(3).sum().backward()
        assert_close(own.grad, batches[hvd.rank()].grad)
        assert_close(layer.state_dict(), plain.state_dict())

    assert len(mortal_job("--carry-on -np 3", 1, worker)) == 2


# Rank r weights row i of its result with (r + 1) * (i + 1). These are the gradients of ranks 0 and
# 2 for a vector of four, if rank 1 is lost between the passes, and if it is lost before them.
GRADIENTS = {
    "allgather": (
        lambda x: hvd.allgather(x[:2]),
        [[2, 4, 0, 0], [10, 12, 0, 0]],
        [[2, 4, 0, 0], [6, 8, 0, 0]],
    ),
    "even alltoall": (
        lambda x: hvd.alltoall(x[:3]),
        [[1, 0, 3, 0], [3, 0, 9, 0]],
        [[1, 0, 3, 0], [2, 0, 6, 0]],
    ),
    "alltoall": (
        lambda x: hvd.alltoall(x, [1, 2, 1])[0],
        [[1, 0, 0, 3], [3, 0, 0, 9]],
        [[1, 0, 0, 3], [2, 0, 0, 6]],
    ),
    "reducescatter": (hvd.reducescatter, [[1, 2, 0, 3]] * 2, [[1, 2, 0, 3]] * 2),
    "summed reducescatter": (
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        [[2, 4, 0, 6]] * 2,
        [[2, 4, 0, 6]] * 2,
    ),
}


def test_rows_that_went_to_a_lost_rank_have_no_gradient(mortal_job):
    def forward(x):
        return [function(row) for row, (function, *_) in zip(x, GRADIENTS.values(), strict=True)]

    def backward(x, results):
        weights = [(hvd.rank() + 1) * torch.arange(1.0, len(one) + 1) for one in results]
        return torch.autograd.grad(results, x, weights)[0].tolist()

    def worker():
        forms = forward, torch.compile(forward, fullgraph=True, backend="aot_eager")
        x = torch.ones(len(GRADIENTS), 4, requires_grad=True)
        results = [form(x) for form in forms]
        if hvd.rank() == 1:
            die()
        return [backward(x, one) for one in results], [backward(x, form(x)) for form in forms]

    for place, (between, before) in enumerate(mortal_job("--carry-on -np 3", 1, worker)):
        assert between == [[case[1][place] for case in GRADIENTS.values()]] * 2
        assert before == [[case[2][place] for case in GRADIENTS.values()]] * 2


def test_other_calls_go_on_without_a_lost_rank_unless_it_is_their_root(mortal_job):
    def worker():
        weight = nn.Parameter(torch.zeros(3))
        optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1), op=hvd.Adasum)
        if hvd.rank() == 0:
            die_before("deltas")
        (-weight[hvd.rank()]).backward()
        optimizer.step()
        with pytest.raises(hvd.HorovodInternalError, match=r"root, rank 0.*is lost"):
            hvd.broadcast_object("text", 0)
        own = torch.tensor(hvd.rank())
        optimizer.param_groups[0]["lr"] = hvd.rank()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hvd.broadcast_parameters([own], 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
        assert own == optimizer.param_groups[0]["lr"] == 1
        assert sum("Rank 0 is lost" in str(one.message) for one in caught) == 2 * (hvd.rank() == 1)
        average = hvd.sparse_allreduce_async(torch.eye(3)[hvd.rank()].to_sparse(), "", hvd.Average)
        return weight.tolist(), average().to_dense().tolist(), hvd.allgather_object(hvd.rank())

    assert mortal_job("--carry-on -np 3", 1, worker) == [([0, 1, 1], [0, 0.5, 0.5], [1, 2])] * 2


def test_late_gradients_are_applied_once_although_a_rank_is_lost(mortal_job, tmp_path):
    def worker():
        counts = nn.Parameter(torch.zeros(5, 3))
        sgd = optim.SGD([counts], lr=1)
        optimizer = hvd.DistributedOptimizer(sgd, defer_stragglers=True, max_lag=1)
        lateness = Lateness(tmp_path, {3: 2}, ranks=[1, 2])
        for step in range(5):
            if (step, hvd.rank()) == (1, 0):
                die()
            with lateness.step(step):
                optimizer.zero_grad()
                (-counts[step, hvd.rank()]).backward()
                optimizer.step()
            if step == 3:
                assert counts[3].tolist() == [0, 0.5, 0]
            if step == 1:  # So that no rank is left out of the step before the late one's.
                optimizer.flush()
                optimizer = hvd.DistributedOptimizer(sgd, defer_stragglers=True, max_lag=1)
        optimizer.flush()
        return counts.detach()

    first, second = mortal_job("--carry-on -np 3", 1, worker)

    assert torch.equal(first, second)
    assert_close(first, torch.tensor([[1 / 3] * 3] + [[0, 0.5, 0.5]] * 4))


@pytest.mark.parametrize("flags", ["--carry-on", "--min-np 1"])
def test_interfaces_that_count_on_a_fixed_size_are_refused(mortal_job, flags):
    def worker():
        from adapcc import AdapCC

        refusal = r"cannot serve .*DistributedOptimizer"
        with pytest.raises(RuntimeError, match=refusal):
            dist.init_process_group("adaptrain", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(RuntimeError, match=refusal):
            AdapCC.init(None, 0, 0, 1)
        with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(RuntimeError, match=refusal):
            allreduce_hook(None, None)

    assert len(mortal_job(f"{flags} -np 1", 0, worker)) == 1
