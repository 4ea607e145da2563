"""In an elastic job one optimizer serves through any reset, and newcomers' fresh ones match it."""

import copy
import gc
import itertools
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import adaptrain.torch as hvd
from adaptrain import _regrouping
from adaptrain.torch._replica import Replica
from adaptrain.torch._rounds import Rounds
from support.deaths import VOTE, die, die_before
from support.one_process import add_embedding
from support.training import Trainer


class Loop:
    """A program. It is given a trainer that plays one rank, or all of them."""

    size, op, tolerance = 3, hvd.Average, 1e-10
    # The calls of a step before which a rank dies, one after another.
    points = ((VOTE,),)
    # Whether it takes a step before elastic.run, which a newcomer must take alone.
    warms_up = False

    def __init__(self, trainer):
        self.trainer, self.model, self.values = trainer, trainer.model, {}
        self.optimizer = self.build()

    def build(self):
        return self.trainer.sgd()

    def wrap(self, optimizer, **options):
        if not self.trainer.distributed:
            return optimizer
        return hvd.DistributedOptimizer(optimizer, op=self.op, **options)

    def resume(self):
        """Runs at the top of the function that a reset starts again."""

    def step(self, number):
        self.trainer.backward(number)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Accumulation(Loop):
    op = hvd.Sum
    points = (("bucket.1",), (VOTE,), ("census", 2), ("sparse.0", 2), ("edits",))

    def build(self):
        _, self.forward = add_embedding(self.trainer)
        return self.wrap(optim.SGD(self.model.parameters(), 0.0005), backward_passes_per_step=2)

    def step(self, number):
        for batch in range(3):
            self.trainer.backward(3 * number + batch, self.forward)
        nn.utils.clip_grad_value_(self.model.stem.parameters(), 0.05)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Scaling(Loop):
    size, tolerance = 2, 1e-4
    points = ((VOTE, 3),)  # In step(), when the gradients have been unscaled.

    def build(self):
        self.scaler = self.values["scaler"] = torch.amp.GradScaler("cpu", 4, growth_interval=2)
        sgd = optim.SGD(self.model.float().parameters(), 0.002, momentum=0.9)
        return self.wrap(sgd, compression=hvd.Compression.fp16, groups=2)

    def step(self, number):
        self.scaler.scale(self.trainer.loss(number)).backward()
        self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class Adasum(Loop):
    op, points = hvd.Adasum, (("deltas",),)

    def step(self, number):
        self.optimizer.zero_grad()
        # Equal steps combine to just that step.
        self.model(torch.full([4], number / 10).double()).square().sum().backward()
        self.optimizer.step()


class Stragglers(Loop):
    points = ((),)

    def build(self):
        return self.wrap(optim.SGD(self.model.parameters(), 0.002), defer_stragglers=True)

    def step(self, number):
        super().step(number)
        if self.trainer.distributed:
            self.optimizer.flush()


class CompiledBatchNorm(Loop):
    size, points, warms_up = 2, (("moments.gradient",),), True

    def build(self):
        kind = hvd.SyncBatchNorm if self.trainer.distributed else nn.BatchNorm1d
        self.model.norm, self.graphs = kind(4).double(), []
        self.forward = lambda x: self.model(self.model.norm(x))
        if self.trainer.distributed:
            self.forward = torch.compile(self.forward, fullgraph=True, backend=self.compile)
        return super().build()

    def compile(self, graph, inputs):
        self.graphs.append(graph)
        assert len(self.graphs) <= 1 + _regrouping.is_newcomer(), "A reset has compiled it again."
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def step(self, number):
        generators = [torch.Generator().manual_seed(9 * number + one) for one in self.trainer.ranks]
        x = torch.cat([torch.randn(5, 4, generator=one) for one in generators]).double()
        (self.forward(x.clone().requires_grad_()) - x[:, :1]).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class RankWithNoBatch(Loop):
    """Rank 0 takes part in the round from within its wait, also in an epoch's first step."""

    points = (("census",),)

    def step(self, number):
        is_idle = number in (1, 3)
        self.trainer.backward(number, lambda x, r: None if r == 0 and is_idle else self.model(x))
        if self.trainer.distributed:
            hvd.barrier()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Joining(Loop):
    points = ((r"optimizer\.join$",), (r"\d\.join\.2",))

    def step(self, number):
        if self.trainer.ranks != [0]:
            self.trainer.backward(number, lambda x, rank: self.model(x) if rank else None)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.trainer.distributed:
            hvd.join()


class OptimizersThatNewcomersNeverMade(Loop):
    points = ((VOTE,), (VOTE, 2))

    def build(self):
        self.kept = []
        return self.trainer.sgd(self.model.heads.parameters())

    def resume(self):
        self.inner = self.wrap(optim.SGD([*self.model.stem.parameters()], 0.01))
        self.kept.append(self.inner)

    def step(self, number):
        super().step(number)
        self.inner.step()
        self.inner.zero_grad()
        if number == 0:
            self.kept.append(copy.deepcopy(self.optimizer))


def await_newcomer(state):
    Path(f"welcome.{state.faults}").touch()
    while True:
        state.check_host_updates()
        time.sleep(0.01)


def train_through_faults(kind):
    """Each fault is followed by two steps without the victim, and one with its replacement."""
    warnings.simplefilter("error", RuntimeWarning)
    loop = kind(Trainer(True, kind.op, {}))
    state = hvd.elastic.TorchState(loop.model, loop.optimizer, sizes=[], faults=0, **loop.values)
    if kind.warms_up:
        loop.step(0)
        state.restore()
    while _regrouping.is_newcomer() and len([*Path().glob("welcome.*")]) < len(deaths()):
        time.sleep(0.01)

    @hvd.elastic.run
    def train(state):
        loop.trainer.ranks = [hvd.rank()]
        loop.resume()
        while len(state.sizes) <= 4 * len(kind.points):
            state.faults, stage = divmod(len(state.sizes), 4)
            if stage == 3 and hvd.size() < kind.size:
                await_newcomer(state)
            # By turns the last rank and the first.
            victim = 0 if state.faults % 2 else kind.size - 1
            if stage == 1 and (hvd.size(), hvd.rank()) == (kind.size, victim):
                point = kind.points[state.faults]
                die_before(*point) if point else die()
            loop.step(len(state.sizes))
            state.sizes.append(hvd.size())
            state.commit()

    train(state)
    gc.collect()
    alive = [one for one in gc.get_objects() if issubclass(type(one), Replica | Rounds)]
    optimizers = 1 + len(getattr(loop, "kept", ()))
    assert len(alive) <= optimizers + 1, "An earlier epoch has left something behind."
    assert_close(
        loop.model.state_dict(), train_alone(kind, state.sizes), rtol=0, atol=kind.tolerance
    )
    return state.sizes, b"".join(one.numpy().tobytes() for one in loop.model.state_dict().values())


def deaths():
    return list(Path().glob("death.*"))


def train_alone(kind, sizes):
    loop = kind(Trainer(False, kind.op, {}))
    loop.resume()
    for number, size in enumerate(sizes):
        loop.trainer.ranks = range(size)
        loop.trainer.share = 1 / size if kind.op == hvd.Average else 1
        loop.step(number)
    return loop.model.state_dict()


@pytest.mark.parametrize("kind", Loop.__subclasses__())
def test_training_equals_one_process_whenever_ranks_die_and_join(mortal_job, kind):
    flags = f"-np {kind.size} --min-np 1 --blacklist-cooldown-range 0 0"

    first, *others = mortal_job(flags, len(kind.points), train_through_faults, kind)

    assert others == [first] * (kind.size - 1)
    whole, short = kind.size, kind.size - 1
    assert first[0] == [*itertools.chain(*[[whole, short, short, whole]] * len(kind.points)), whole]


def test_an_optimizer_follows_its_process_set_while_that_fits_the_job(adaptrun, mortal_job):
    def worker():
        pairs = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2])]
        weights = [nn.Parameter(torch.zeros([])) for _ in pairs]
        optimizers = [
            hvd.DistributedOptimizer(optim.SGD([weight], lr=1), op=hvd.Sum, process_set=pair)
            for weight, pair in zip(weights, pairs, strict=True)
        ]
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.backward()
            optimizer.step()
        was_rank = hvd.rank()
        if was_rank == 0:
            while len([*Path().glob("stepped.*")]) < 2:
                time.sleep(0.01)
            die()
        Path(f"stepped.{was_rank}").touch()
        with pytest.raises(hvd.HorovodInternalError):
            hvd.barrier()
        _regrouping.regroup()
        weights[0].backward()  # Its old gradient is gone, and rank 2 has become a member.
        with pytest.raises(ValueError, match="not registered"):
            optimizers[1].step()
        return was_rank, hvd.rank(), weights[0].grad.item()

    adaptrun.environment["ADAPTRAIN_DYNAMIC_PROCESS_SETS"] = "1"

    assert mortal_job("-np 3 --min-np 2", 1, worker) == [(1, 0, 2), (2, 1, 2)]
