"""Several sequences use one engine's passes and KV cache, and one's failure harms no other."""

from itertools import count

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.decoding.planning import plan
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.loading.decoder import CPU_PREFILL_CHUNK
from tests.support.crowds import assert_as_alone, crowd, finish, start, text_of
from tests.support.generation import greedy, watch_plans
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options",
    [
        {"parallel": -1},
        {"parallel": 1},
        {"parallel": 3, "chain": 3, "batch_size": 1},
        {"parallel": 5, "stock_kernels": True},
    ],
    ids=str,
)
def test_any_crowd_gets_the_answers_that_each_would_get_alone(tiny, plain, options, seed):
    with Engine(tiny.target, tiny.good, ctx_size=400, threads=1, draft_window=64, **options) as engine:
        sequences = crowd(engine, seed)
    assert_as_alone(sequences, plain)
    assert sum(each.tally.cached_tokens for each in sequences) > 20
    assert sum(sum(each.tally.accepted_at) for each in sequences) > 50


@pytest.fixture
def shared(tiny):
    with Engine(tiny.target, tiny.good, ctx_size=700, threads=1, parallel=-1) as engine:
        yield engine


def test_a_long_prompt_is_read_in_pieces_while_others_go_on(shared, monkeypatch):
    running, long, short = (
        start(shared, PROMPT, 600),
        start(shared, text_of(0, 600)),
        start(shared, text_of(1, 9)),
    )
    shared.advance([running])
    plans = watch_plans(monkeypatch)
    shared.advance([running, long, short])
    assert short.has_output
    while not long.has_output:
        before = len(running.tokens)
        shared.advance([running, long])
        assert len(running.tokens) > before
    assert max(each.size for each in plans) == CPU_PREFILL_CHUNK


def test_equal_prompts_are_read_once_and_draft_alike(tiny):
    with Engine(tiny.target, tiny.good, threads=1, parallel=4, chain=3) as engine:
        sequences = [start(engine, text_of(0, 300), 40) for _ in range(3)]
        first, *others = finish(engine, sequences)
    assert others == [first, first]
    assert [each.tally.cached_tokens for each in sequences] == [0, 299, 299]
    assert sequences[0].tally.accepted_at == sequences[1].tally.accepted_at == sequences[2].tally.accepted_at


@pytest.mark.parametrize("parallel", [1, -1])
def test_a_follow_up_survives_other_requests_and_drafts_as_from_the_start(tiny, drafting, parallel):
    system = text_of(0, 60)
    with Engine(tiny.target, tiny.good, threads=1, parallel=parallel, chain=4) as engine:
        first = greedy(engine, system + PROMPT, cache_prompt=True)
        for other in (text_of(1, 90), system + text_of(2, 9), *[PROMPT] * 10):
            greedy(engine, other, max_tokens=5, cache_prompt=True)
        prompt = [*system, *PROMPT, *first.tokens, 7, 8, 9]
        result, fresh = greedy(engine, prompt, cache_prompt=True), greedy(drafting, prompt)
    assert len(prompt) - result.stats.cached_tokens == 4
    assert (result.tokens, result.stats.acceptance_by_depth) == (
        fresh.tokens,
        fresh.stats.acceptance_by_depth,
    )


def test_a_full_cache_takes_the_end_of_the_oldest_text(shared):
    texts = [text_of(seed, 550) for seed in range(3)]
    for text in texts:
        greedy(shared, text, max_tokens=1, cache_prompt=True)
    cached = [
        greedy(shared, text, max_tokens=1, cache_prompt=True).stats.cached_tokens for text in texts[::-1]
    ]
    assert cached == [549, 549, 1400 - 2 * 550]


def test_answers_that_outgrow_the_cache_take_turns(shared, plain):
    sequences, served = [start(shared, text_of(seed, 20), 600) for seed in range(4)], []
    while waiting := [each for each in sequences if not each.ended]:
        served.append((len(shared.advance(waiting)), len(waiting)))
    assert {(4, 4), (3, 4), (2, 4)} <= set(served)
    assert_as_alone(sequences, plain)


def test_one_sequences_failure_ends_it_alone(shared, plain):
    def fail(tokens, logits):
        return logits if len(tokens) < 20 else 1 / 0

    sequences = [
        start(shared, PROMPT, 40, steering=LogitsProcessors(edit_logits=edit)) for edit in (None, fail, None)
    ]
    finish(shared, sequences)
    assert isinstance(sequences.pop(1).error, ZeroDivisionError)
    assert_as_alone(sequences, plain)


def test_after_a_failed_pass_all_can_go_on(shared, plain, monkeypatch):
    sequences, verify = [start(shared, text_of(seed, 20), 40) for seed in range(3)], Target.verify
    for _ in range(3):
        shared.advance(sequences)
    with monkeypatch.context() as patch:
        patch.setattr(Target, "verify", lambda *arguments: verify(*arguments) and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            shared.advance(sequences)
    finish(shared, sequences)
    assert_as_alone(sequences, plain)


def passes_until_a_long_prompt_is_answered(engine, short_length, seed):
    """Three clients loop on short prompts while a fourth sends a long one. The count stops at 100."""
    long, seeds = start(engine, text_of(seed, 640)), count(seed + 1)
    waiting = [long]
    for passes in range(1, 100):
        waiting = [each for each in waiting if not each.ended]
        waiting += [start(engine, text_of(next(seeds), short_length), 3) for _ in range(4 - len(waiting))]
        engine.advance(waiting)
        if long.has_output:
            return passes
    return 100


@pytest.mark.parametrize("options", [{}, {"no_draft": True}], ids=str)
@pytest.mark.parametrize("short_length", [CPU_PREFILL_CHUNK - 1, 250])
def test_short_prompts_that_keep_coming_do_not_starve_a_long_one(tiny, monkeypatch, options, short_length):
    bound = (plan.MAX_OVERTAKEN + 1) * 640 // CPU_PREFILL_CHUNK
    with Engine(tiny.target, ctx_size=900, threads=1, parallel=4, batch_size=1, **options) as engine:
        assert passes_until_a_long_prompt_is_answered(engine, short_length, seed=0) <= bound
        monkeypatch.setattr(plan, "MAX_OVERTAKEN", 1000)
        assert passes_until_a_long_prompt_is_answered(engine, short_length, seed=1000) > bound
