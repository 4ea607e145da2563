"""An optimizer under the straggler policy, whose weights show which gradients it has applied."""

import numpy as np
import torch
from torch import nn, optim

import adaptrain.torch as hvd
from support.lateness import Lateness, mark

STEPS = 4


class Counter:
    """A weight that counts how often each step's and rank's gradient has been applied."""

    def __init__(self, dtype=torch.float32, others=(), **options):
        self.weight = nn.Parameter(torch.zeros(STEPS, hvd.size(), dtype=dtype))
        options = {"op": hvd.Sum, "max_lag": STEPS, **options}
        rate = 1 if options["op"] == hvd.Sum else hvd.size()
        sgd = optim.SGD([self.weight, *others], lr=rate)
        self.optimizer = hvd.DistributedOptimizer(sgd, defer_stragglers=True, **options)
        self.history = []

    def loss(self, step):
        return -(self.weight * torch.from_numpy(mark(STEPS, step))).sum().real

    def plain_step(self, step):
        self.optimizer.zero_grad()
        self.loss(step).backward()
        self.optimizer.step()

    def train(self, folder, late, take_step=None, ranks=None):
        lateness = Lateness(folder, late, ranks)
        for step in range(STEPS):
            with lateness.step(step):
                (take_step or self.plain_step)(step)
            self.note()
        self.optimizer.flush()
        return self.note()

    def note(self):
        self.history.append(self.weight.detach().real.double().numpy().copy())
        return self.history


def all_but(*entries):
    expected = np.ones((STEPS, 3))
    for entry in entries:
        expected[entry] = 0
    return expected


def quarter(weight):
    if weight.grad is not None:
        weight.grad.data /= 4
