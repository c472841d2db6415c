"""Layers are divided among devices in proportion to their free memory."""

import random
from itertools import accumulate

import pytest

from eagle3_gguf.loading.layer_split import layer_counts


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_gets_a_device_and_the_bytes_follow_the_rooms(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 1, 20]) for _ in range(chance.randint(1, 60))] + [1]
    rooms = [chance.choice([0, 1, 3]) for _ in range(chance.randint(1, 5))] + [2]
    counts = layer_counts(sizes, rooms)
    assert (sum(counts), min(counts) >= 0) == (len(sizes), True)
    for end, count, room in zip(accumulate(counts), counts, rooms, strict=True):
        assert sum(sizes[end - count : end]) == pytest.approx(sum(sizes) * room / sum(rooms), abs=max(sizes))
