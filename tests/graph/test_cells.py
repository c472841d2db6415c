"""The KV cells' masks show each query exactly the positions of its lane, whatever was done before."""

import random

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.graph.cells import KvCells


@pytest.mark.parametrize("seed", range(10))
def test_masks_follow_a_model_of_the_lanes(seed):
    chance, cells = random.Random(seed), KvCells(2000, 4)
    lanes = [{} for _ in range(4)]  # the cell at each position
    for _ in range(300):
        index, other = chance.sample(range(4), 2)
        lane, end = lanes[index], max(lanes[index], default=-1) + 1
        at, action = chance.randint(0, end), chance.random()
        if action < 0.5 and end < 400:
            positions = range(end, end + chance.randint(1, 64))
            placed = cells.place([index] * len(positions), positions)
            assert not set(placed) & {cell for each in lanes for cell in each.values()}
            lane |= zip(positions, placed, strict=True)
        elif action < 0.7:
            cells.truncate(index, at)
            lanes[index] = {position: cell for position, cell in lane.items() if position < at}
        elif action < 0.8:
            cells.forget_before(index, at)
            lanes[index] = {position: cell for position, cell in lane.items() if position >= at}
        else:
            cells.truncate(other, 0)
            cells.share(index, other, at // 2, at)
            lanes[other] = {position: cell for position, cell in lane.items() if at // 2 <= position < at}
        window, causal = chance.choice([0, 5]), chance.random() < 0.5
        masks = cells.mask(range(4), [at] * 4, window=window, causal=causal)
        for number, (each, mask) in enumerate(zip(lanes, masks, strict=True)):
            seen = [
                c for p, c in each.items() if not (causal and p > at) and not (window and at - p >= window)
            ]
            assert np.flatnonzero(mask != -np.inf).tolist() == sorted(seen)
            assert not mask[seen].any()
            assert cells.cached(number) == max(each, default=-1) + 1


def test_a_full_cache_is_refused_and_then_shrinks_again():
    cells = KvCells(512, 1)
    cells.place([0] * 511, range(511))
    with pytest.raises(Eagle3Error, match="full"):
        cells.place([0, 0], [511, 512])
    assert (cells.cached(0), cells.span) == (511, 512)
    cells.truncate(0, 10)
    assert (cells.place([0], [10]), cells.span) == ([10], 256)
