"""The checks of results pass right ones and catch wrong ones. One process plays all ranks."""

import dataclasses

import numpy as np
import pytest

from adaptrain.launch._bench.cases import Collective
from adaptrain.launch._bench.catalogue import CASES
from adaptrain.launch._bench.contenders import select_contenders
from adaptrain.launch._bench.protocol import Setup
from adaptrain.launch._bench.worker import mlp
from adaptrain.launch._bench.worker.profiles import start_up_seconds
from adaptrain.launch._bench.worker.sums import Sums
from adaptrain.launch._bench.worker.transfers import Transfers
from adaptrain.launch._bench.worker.worker import Worker

CASE = {case.name: case for case in CASES}


def summed(case, size, *, calls=None):
    """Rank 0's workload and buffer after a round."""
    buffers = []
    workloads = [Sums(case, rank, size, buffers.append) for rank in range(size)]
    for workload in workloads:
        workload.refill(3)
    for _ in range(case.lead_in + case.calls if calls is None else calls):
        total = sum(buffers)
        for buffer in buffers:
            buffer[:] = total
    return workloads[0], buffers[0]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.startswith("size/")], ids=lambda case: case.name
)
def test_back_to_back_sums_stay_finite_and_exact(case):
    workload, buffer = summed(case, 2)
    assert np.isfinite(buffer).all()
    assert workload.fault() is None


@pytest.mark.parametrize("size", [3, 8, 21])
def test_one_sum_is_exact_for_any_number_of_ranks(size):
    workload, _ = summed(CASE["waiting/hosts"], size)
    assert workload.fault() is None


def test_one_wrong_bit_in_the_last_element_is_caught():
    workload, buffer = summed(CASE["waiting/hosts"], 4)
    buffer.view(np.uint32)[-1] ^= 1
    assert workload.fault().startswith(f"element {buffer.size - 1} is ")


def test_swapped_chunks_are_caught():
    workload, buffer = summed(CASE["waiting/hosts"], 4)
    chunks = buffer.reshape(8, -1)
    chunks[[1, 2]] = chunks[[2, 1]]
    assert workload.fault().startswith(f"element {chunks.shape[1]} is ")


def test_a_skipped_call_is_caught():
    case = CASE["size/4KiB"]
    workload, _ = summed(case, 2, calls=case.lead_in + case.calls - 1)
    assert workload.fault().startswith("element 0 is ")


def test_the_result_of_an_earlier_round_is_caught():
    workload, buffer = summed(CASE["size/4KiB"], 2)
    stale = buffer.copy()
    workload.refill(4)
    buffer[:] = stale
    assert workload.fault().startswith("element 0 is ")


RIGHT_RESULTS = {
    Collective.BROADCAST: lambda inputs: inputs[0].copy(),
    Collective.ALLGATHER: np.concatenate,
    Collective.REDUCESCATTER: lambda inputs: sum(inputs).reshape(3, -1)[1],
    Collective.ALLTOALL: lambda inputs: np.stack(inputs).reshape(3, 3, -1)[:, 1].ravel(),
}


def transferred(collective, spoil=lambda result: result):
    """Rank 1's workload, input and output buffer after a round on three ranks."""
    case = dataclasses.replace(CASE[f"{collective.value}/hosts"], tensor_bytes=120_004)
    inputs, outputs = [], []

    def bind(_, source, target):
        inputs.append(source)
        outputs.append(target)
        return lambda: spoil(RIGHT_RESULTS[collective](inputs))

    workloads = [Transfers(case, rank, 3, bind) for rank in range(3)]
    for workload in workloads:
        workload.refill(3)
    workloads[1].call()
    return workloads[1], inputs[1], outputs[1]


@pytest.mark.parametrize("collective", RIGHT_RESULTS)
def test_a_right_transfer_passes_and_its_larger_buffer_has_the_cases_size(collective):
    workload, source, target = transferred(collective)
    assert workload.fault() is None
    assert max(source.nbytes, target.nbytes) == 120_000
    workload.refill(4)
    assert workload.fault().startswith("element 0 is ")


@pytest.mark.parametrize("collective", RIGHT_RESULTS)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda result: None,
        lambda result: result[:-1],
        lambda result: np.roll(result, 10_000 if result.size > 10_000 else 1),
        lambda result: np.append(result[:-1], np.float32(0)),
    ],
    ids=["nothing done", "too short", "shares misplaced", "last element"],
)
def test_a_wrong_transfer_is_caught(collective, spoil):
    workload, _, _ = transferred(collective, spoil)
    assert workload.fault()


@pytest.fixture
def training():
    pytest.importorskip("torch", reason="the training cases need PyTorch")
    from adaptrain.launch._bench.worker import training

    return training


def train_alone(training, size):
    case = CASE["train/hosts"]
    workload = training.Training(case, 0, size, lambda model, optimizer: (model, optimizer))
    workload.refill(0)
    for _ in range(case.lead_in + case.calls):
        workload.call()
    return workload


def test_the_mlp_has_98_tensors_of_12_7_mb(training):
    sizes = [weights.nbytes for weights in training.build_model().parameters()]
    assert (len(sizes), round(sum(sizes) / 1e6, 1)) == (98, 12.7)


def test_tensorflows_mlp_has_the_shapes_of_pytorchs(training):
    shapes = [tuple(weights.shape) for weights in training.build_model().parameters()]
    assert [weights.T.shape for weights in mlp.initial_weights().values()] == shapes


def test_training_passes_on_the_whole_batch_and_each_round_starts_afresh(training):
    workload = train_alone(training, size=1)
    assert workload.fault() is None
    trained = workload.digest()
    workload.refill(1)
    assert workload.digest() != trained


def test_training_that_loses_the_other_ranks_gradients_is_caught(training):
    assert "off one process's on the whole batch" in train_alone(training, size=2).fault()


class Unpunctual:
    """An optimizer for one process that plays two ranks. Rank 1's gradients come two steps late."""

    def __init__(self, training, model, optimizer, lost_step):
        self.training, self.model, self.optimizer = training, model, optimizer
        self.zero_grad, self.lost_step = optimizer.zero_grad, lost_step
        self.steps, self.kept = 0, []

    def step(self):
        features, labels = self.training.draw_batch(self.steps, [1])
        loss = self.training.nn.functional.cross_entropy(self.model(features), labels)
        if self.steps != self.lost_step:
            self.kept.append(self.training.torch.autograd.grad(loss, [*self.model.parameters()]))
        self.steps += 1
        self.apply(self.kept[:-2])
        del self.kept[:-2]

    def flush(self):
        self.zero_grad(set_to_none=False)
        self.apply(self.kept)

    def apply(self, late):
        for weights, *gradients in zip(self.model.parameters(), *late, strict=True):
            weights.grad = sum(gradients, weights.grad) / 2
        self.optimizer.step()


@pytest.mark.parametrize("lost_step", [None, 9])
def test_deferred_gradients_pass_and_one_lost_gradient_is_caught(training, lost_step):
    case = CASE["train/hosts-deferring"]
    workload = training.Training(
        case, 0, 2, lambda model, plain: (model, Unpunctual(training, model, plain, lost_step))
    )
    workload.refill(0)
    for _ in range(case.calls):
        workload.call()
    assert (workload.fault() is None) == (lost_step is None), workload.fault()


def test_the_start_up_profile_is_read_only_from_a_whole_line(tmp_path):
    record = tmp_path / "record.jsonl"
    assert start_up_seconds(record) is None
    start = '{"kind": "job"}\n{"kind": "profile", "cause": "start-up", "seconds": 0.7'
    record.write_text(start)
    assert start_up_seconds(record) is None
    record.write_text(start + '5}\n{"kind": "profile", "cause": "drift", "seconds": 2}\n')
    assert start_up_seconds(record) == 0.75


def test_the_backends_contender_runs_on_the_backend(training):
    """On one rank: with several it runs the code that Gloo's contender does."""
    (contender,) = select_contenders(["adaptrain-dist"])
    threads, worker = training.torch.get_num_threads(), Worker(0)
    worker.set_up(Setup(1, False, False, [0], False))
    try:
        for name in ("alltoall/hosts", "train/hosts"):
            worker.prepare(CASE[name], contender, [worker.open_store()])
            worker.refill(contender, 0)
            worker.run(contender, 0.0, [0.0] * CASE[name].calls)
            assert worker.audit(contender).fault is None
        assert training.torch.distributed.get_backend() == "adaptrain"
    finally:
        worker.close()
        training.torch.set_num_threads(threads)
