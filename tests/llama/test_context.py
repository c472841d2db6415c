"""Misuse of a context raises an error, where it would abort llama.cpp or read stray memory."""

import gc
from itertools import permutations

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.decoders import open_model


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def batch_of(count, token=5, lanes=(0,), output=False):
    batch = Batch()
    batch.extend([token] * count, 0, lanes, output=output)
    return batch


def open_all(tiny):
    model, drafter = LlamaModel(tiny.target), open_model(tiny.good)
    target = TargetContext(model, cells=256, lanes=2, batch_size=16, outputs=4, taps=[2, 4, 5])
    return [model, drafter, target, Eagle3Context(drafter, target, cells=256, batch_size=8)]


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_closing_in_any_order_is_safe(tiny, order):
    handles = open_all(tiny)
    for index in order:
        handles[index].close()
        with pytest.raises(Eagle3Error, match="closed"):  # the draft context depends on all of them
            handles[3].decode(batch_of(1), zeros(1, 64))
    assert all(handle.closed for handle in handles)


def test_a_draft_context_keeps_what_it_borrows_alive(tiny):
    context = open_all(tiny)[3]
    gc.collect()
    context.decode(batch_of(1, output=True), np.ones((1, 64), np.float32))
    assert np.isfinite(context.logits(0)).all()


MISUSES = {
    "too many lanes": lambda t, d: TargetContext(t.model, cells=8, lanes=257),
    "more lanes than the batch": lambda t, d: TargetContext(t.model, cells=8, lanes=9, batch_size=8),
    "a negative tap": lambda t, d: TargetContext(t.model, cells=8, taps=[-1]),
    "a tap past the layers": lambda t, d: TargetContext(t.model, cells=8, taps=[9]),
    "features before a pass": lambda t, d: t.features([0]),
    "an empty batch": lambda t, d: t.decode(Batch()),
    "an oversized batch": lambda t, d: t.decode(batch_of(17)),
    "too many outputs": lambda t, d: t.decode(batch_of(5, output=True)),
    "a token past the vocabulary": lambda t, d: d.decode(batch_of(1, token=288), zeros(1, 64)),
    "a token with no lane": lambda t, d: t.decode(batch_of(1, lanes=[])),
    "a lane out of range": lambda t, d: t.decode(batch_of(1, lanes=[2])),
    "truncating a missing lane": lambda t, d: t.truncate(300, 0),
    "sharing with a missing lane": lambda t, d: t.share(0, -2, 0, 1),
    "logits of an unflagged row": lambda t, d: (t.decode(batch_of(2)), t.logits(1)),
    "sampling before a pass": lambda t, d: Sampler(t.model, Sampling(), []).draw(t, 0),
    "features of the wrong width": lambda t, d: d.encode(zeros(1, 64)),
    "an oversized encoder batch": lambda t, d: d.encode(zeros(9, 192)),
    "states of the wrong width": lambda t, d: d.decode(batch_of(1), zeros(1, 192)),
    "some outputs of a drafter": lambda t, d: d.decode(
        Batch([5, 5], [0, 1], [[0]] * 2, [False, True]), zeros(2, 64)
    ),
    "states without outputs": lambda t, d: (d.decode(batch_of(1), zeros(1, 64)), d.states([0])),
    "a target as the drafter": lambda t, d: Eagle3Context(t.model, t, cells=8),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_instead_of_reaching_llama_cpp(tiny, misuse):
    *_, target, drafter = open_all(tiny)
    with pytest.raises(ValueError, match=r"\w"):
        MISUSES[misuse](target, drafter)


def test_a_full_cache_is_an_error(tiny):
    context = TargetContext(LlamaModel(tiny.target), cells=256, batch_size=256)
    context.decode(batch_of(256))
    with pytest.raises(Eagle3Error, match="Raise -c"):
        context.decode(Batch([5], [256], [[0]], [True]))
