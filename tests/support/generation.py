"""Generates with an engine, a sequence or a bare context, and watches what is verified."""

import numpy as np

from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.llama.batch import Batch
from tests.support.prompts import PROMPT


def decode_all(context, tokens, start=0, lane=0):
    """Returns the logits of every token, from one pass."""
    batch = Batch()
    batch.extend(tokens, start, [lane], output=True)
    context.decode(batch)
    return np.array([context.logits(row) for row in range(len(tokens))])


def greedy_sequence(model, prompt, answer_length=500, slot=0):
    return TokenSequence(
        model, prompt, Sampling(temperature=0), StoppingText(), len(prompt) + answer_length, slot
    )


def greedy(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"temperature": 0, "max_tokens": 60} | options)


def watch_plans(monkeypatch):
    """Returns a list that gains every plan that a target verifies."""
    seen, verify = [], Target.verify
    monkeypatch.setattr(Target, "verify", lambda self, plans: seen.extend(plans) or verify(self, plans))
    return seen
