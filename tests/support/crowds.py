"""Runs many requests on one engine at once, and checks that each gets the answer that it would alone."""

import numpy as np

from eagle3_gguf.config.sampling import Sampling
from tests.support.generation import greedy
from tests.support.prompts import PROMPT


def start(engine, prompt, max_tokens=20, **options):
    return engine.prompter.start(
        prompt, Sampling(temperature=0), max_tokens, None, cache_prompt=True, **options
    )


def finish(engine, sequences):
    """Runs the sequences to their ends, and returns their answers' tokens."""
    while waiting := [each for each in sequences if not each.ended]:
        engine.advance(waiting)
    return [each.tokens[each.prompt_length :] for each in sequences]


def text_of(seed, length):
    """Returns random tokens of the tiny vocabulary, none of them special."""
    return np.random.default_rng(seed).integers(3, 259, length).tolist()


def crowd(engine, seed, steering=lambda: None, count=14):
    """Runs related requests that come, go and are cancelled at random, and returns all their sequences."""
    random, everyone, waiting = np.random.default_rng(seed), [], []
    while len(everyone) < count or waiting:
        if len(everyone) < count and (not waiting or random.random() < 0.3):
            earlier = random.choice(everyone[-5:]).tokens if everyone else PROMPT
            kept = earlier[: random.choice([0, len(earlier), random.integers(len(earlier))])][:200]
            prompt = kept + text_of(random, random.choice([1, 30, 150])) * (not kept or random.random() < 0.8)
            everyone.append(start(engine, prompt, int(random.integers(1, 90)), steering=steering()))
            waiting.append(everyone[-1])
        engine.advance(waiting)
        waiting = [each for each in waiting if not each.ended and random.random() > 0.01]
    return everyone


def assert_as_alone(sequences, plain):
    for each in sequences:
        prompt, answer = each.tokens[: each.prompt_length], each.tokens[each.prompt_length :]
        assert each.error is None
        assert answer == greedy(plain, prompt, max_tokens=len(answer)).tokens
