"""ElasticSampler, with one object for each rank of a pretend job."""

import json
import random
from collections import Counter
from unittest import mock

import pytest
from torch.utils.data import DataLoader

from adaptrain.torch._elastic import sampler as module
from adaptrain.torch.elastic import ElasticSampler


def seated(rank, size):
    return mock.patch.multiple(module, rank=lambda: rank, size=lambda: size)


def samplers_of(size, count, progress=None, **options):
    samplers = []
    for rank in range(size):
        with seated(rank, size):
            samplers.append(ElasticSampler(range(count), **options))
            if progress:
                samplers[-1].load_state_dict(json.loads(progress))
    return samplers


@pytest.fixture
def sampler():
    with seated(0, 1):
        yield ElasticSampler(range(10), shuffle=False)


@pytest.mark.parametrize("seed", range(4))
def test_each_sample_is_committed_once_whatever_the_sizes(seed):
    chance = random.Random(seed)
    for _ in range(50):
        count, shuffle = chance.choice([0, 1, 2, 7, 24, 101]), chance.random() < 0.8
        progress, committed, is_over = None, [], False
        while not is_over:
            size, batch_size = chance.randint(1, 6), chance.randint(1, 5)
            samplers = samplers_of(size, count, progress, shuffle=shuffle, seed=seed)
            # As a loader that prefetches all, and then has batches to throw away.
            shards = [list(one) for one in samplers]
            assert {len(one) for one in (*shards, *samplers)} == {len(shards[0])}
            pending, first_index = [], chance.choice([0, 40])
            for index, start in enumerate(range(0, len(shards[0]), batch_size), first_index):
                if chance.random() < 0.3:
                    break
                batches = [shard[start : start + batch_size] for shard in shards]
                recorded_size = chance.choice([batch_size, len(batches[0])])
                for one, batch in zip(samplers, batches, strict=True):
                    one.record_batch(index, recorded_size)
                    pending += batch
                if chance.random() < 0.5:
                    progress = json.dumps(chance.choice(samplers).state_dict())
                    committed, pending = committed + pending, []
                    most_padding = size - 1
            else:
                committed, is_over = committed + pending, True
                most_padding = size - 1 if pending or not committed else most_padding

        assert sorted(Counter(committed)) == list(range(count))
        assert len(committed) - count <= most_padding


def test_ranks_take_turns_and_padding_repeats_the_first_samples():
    assert [list(one) for one in samplers_of(3, 7, shuffle=False)] == [
        [0, 3, 6],
        [1, 4, 0],
        [2, 5, 1],
    ]
    assert [list(one) for one in samplers_of(4, 1)] == [[0]] * 4


def test_the_order_follows_seed_plus_epoch():
    def order(seed, epoch):
        with seated(0, 1):
            sampler = ElasticSampler(range(50), seed=seed)
            sampler.set_epoch(epoch)
            return list(sampler)

    assert order(1, 2) == order(3, 0) == order(-1, 4) != order(1, 3)
    assert sorted(order(-5, 0)) == list(range(50))


def test_a_loader_goes_on_after_the_recorded_batches_and_keeps_its_length(sampler):
    loader = DataLoader(range(10), batch_size=4, sampler=sampler, num_workers=1)
    for index, _ in enumerate(loader):
        sampler.record_batch(index, 4)
        assert len(loader) == 3
        break

    assert [batch.tolist() for batch in loader] == [[4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(("recorded", "left"), [(6, [6, 7, 8, 9]), (10, [])])
def test_set_epoch_continues_the_epoch_that_a_reset_has_interrupted(sampler, recorded, left):
    sampler.set_epoch(3)
    list(sampler)
    sampler.record_batch(0, recorded)
    sampler.reset()
    sampler.set_epoch(3)

    assert list(sampler) == left


@pytest.mark.parametrize("next_epoch", [0, 1])
def test_set_epoch_at_the_end_of_an_epoch_starts_another(sampler, next_epoch):
    sampler.load_state_dict({"epoch": 0, "processed_num": 12})
    assert list(sampler) == []
    sampler.set_epoch(next_epoch)

    assert list(sampler) == list(range(10))


def test_a_program_that_never_calls_set_epoch_still_gets_samples(sampler):
    first = list(sampler)
    sampler.record_batch(0, 10)

    assert list(sampler) == first


def test_bad_input_is_named_and_changes_nothing(sampler):
    sampler.record_batch(0, 2)
    with pytest.raises(ValueError, match="batch_size is -1"):
        sampler.record_batch(1, -1)
    with pytest.raises(TypeError, match=r"epoch is 1\.5"):
        sampler.set_epoch(1.5)
    with pytest.raises(ValueError, match="no 'processed_num'"):
        sampler.load_state_dict({"epoch": 4})
    with pytest.raises(ValueError, match="processed_num is -3"):
        sampler.load_state_dict({"epoch": 4, "processed_num": -3})
    with pytest.raises(TypeError, match="has no length"):
        ElasticSampler(iter([]))

    assert sampler.state_dict() == {"epoch": 0, "processed_num": 2}
