"""A prompt that starts as an earlier text did is prefilled only from where they part."""

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.decoding.verify import Verified
from tests.support.generation import greedy, watch_plans
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_related_prompts_gets_the_answers_of_a_fresh_start(speculating, plain, seed):
    random, text, reused = np.random.default_rng(seed), list(PROMPT), 0
    for _ in range(15):
        kept = text[: random.choice([len(text), random.integers(1, len(text) + 1)])]
        prompt = kept + random.integers(3, 259, random.choice([0, 1, 30, 200])).tolist()
        result = greedy(speculating, prompt, max_tokens=12, cache_prompt=True)
        assert result.tokens == greedy(plain, prompt, max_tokens=12).tokens
        text, reused = prompt + result.tokens, reused + result.stats.cached_tokens
    assert reused > 100


def test_the_same_prompt_twice_and_then_a_prefix_of_it(speculating, plain):
    greedy(speculating, [9])
    for prompt, cached in ((PROMPT, 0), (PROMPT, len(PROMPT) - 1), (PROMPT[:5], 4), (PROMPT[:1], 0)):
        result = greedy(speculating, prompt, cache_prompt=True)
        assert (result.tokens, result.stats.cached_tokens) == (greedy(plain, prompt).tokens, cached)


def test_a_follow_up_reads_only_its_new_tokens_and_drafts_as_from_the_start(drafting, monkeypatch):
    prompt = [*PROMPT, *greedy(drafting).tokens, 7, 8, 9]
    plans = watch_plans(monkeypatch)
    cached = greedy(drafting, prompt, cache_prompt=True)
    assert plans[0].size == len(prompt) - cached.stats.cached_tokens == 4
    assert cached.stats.prompt_tokens_per_second == pytest.approx(4 / cached.stats.prompt_seconds)
    fresh = greedy(drafting, prompt)
    assert (fresh.stats.cached_tokens, fresh.stats.acceptance_by_depth) == (
        0,
        cached.stats.acceptance_by_depth,
    )


def test_an_abandoned_stream_is_reused_and_an_interrupted_round_is_not(speculating, plain, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for is_interrupted in (False, True):
        stream = speculating.stream(PROMPT, temperature=0)
        next(stream)
        if is_interrupted:
            with monkeypatch.context() as patch:
                patch.setattr(Verified, "keep", interrupt)
                with pytest.raises(KeyboardInterrupt):
                    next(stream)
        result = greedy(speculating, cache_prompt=True)
        assert result.tokens == greedy(plain).tokens
        assert result.stats.cached_tokens == (0 if is_interrupted else len(PROMPT) - 1)


def test_a_displaced_stream_still_goes_on(speculating, plain):
    stream = speculating.stream(PROMPT, temperature=0, max_tokens=30, cache_prompt=True)
    first = next(stream).tokens
    greedy(speculating, cache_prompt=True)
    assert (
        first + [token for piece in stream for token in piece.tokens] == greedy(plain, max_tokens=30).tokens
    )


def test_a_cut_into_text_that_the_drafters_window_has_dropped(tiny, plain):
    text = np.random.default_rng(0).integers(3, 259, 400).tolist()
    with Engine(tiny.target, tiny.good, draft_window=64, threads=1) as engine:
        for length in (400, 200, 300, 10):
            result = greedy(engine, text[:length], cache_prompt=True)
            assert result.tokens == greedy(plain, text[:length]).tokens
            assert result.stats.draft_n_accepted > 10
