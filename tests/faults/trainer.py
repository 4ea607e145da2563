"""Usage: trainer.py STEPS FOLDER MODE. Checks each sum, and says in FOLDER/hostN how it ended."""

import sys
import zlib
from pathlib import Path

import numpy as np

import adaptrain as hvd
from adaptrain.launch._bench.faults.journal import Reporter

MOST_HOSTS = 8
# Uneven slices, and enough for the sum to start among the ranks that are there first.
ELEMENTS = 100_003


def gradient(host, number):
    """Its first elements mark the host, so that a sum shows who is in it."""
    values = np.random.default_rng([host, number]).random(ELEMENTS, np.float32)
    values[:MOST_HOSTS] = np.arange(MOST_HOSTS) == host
    return values


def train(state):
    while state.number <= steps:
        reporter.await_turn(state.number)
        total = hvd.allreduce(gradient(reporter.host, state.number), name="gradient", op=hvd.Sum)
        summed = np.flatnonzero(total[:MOST_HOSTS])
        np.testing.assert_allclose(total, sum(gradient(one, state.number) for one in summed), 1e-6)
        state.weights = state.weights + total
        hosts = hvd.allgather(np.array([reporter.host]), name="hosts").tolist()
        reporter.report(state.number, hosts, zlib.crc32(state.weights))
        state.number += 1
        if is_elastic:
            state.commit()


steps, folder, is_elastic = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "elastic"
hvd.init()
reporter = Reporter()
state = hvd.elastic.ObjectState(number=1, weights=np.zeros(ELEMENTS, np.float32))
ending = folder / f"host{reporter.host}"
try:
    (hvd.elastic.run(train) if is_elastic else train)(state)
except Exception as error:
    ending.write_text(f"{type(error).__name__}: {error}")
    raise
ending.write_text(f"rank {hvd.rank()} of {hvd.size()}, {state.weights[reporter.host]:g} gradients")
