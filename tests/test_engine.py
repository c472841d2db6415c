"""An engine's output is the target's, whatever is drafted, and it ends exactly where it should."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product, zip_longest

import numpy as np
import pytest
from scipy.stats import chisquare

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.decoding.verify import Verified
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support import tiny_models
from tests.support.generation import decode_all, greedy
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT
from tests.support.transformers_pass import transformers_pass


def inside_an_accepted_run(engine):
    """The index of a token that is new to the answer and has accepted tokens after it in its round."""
    answer = []
    for piece in engine.stream(PROMPT, temperature=0, max_tokens=60):
        if len(piece.tokens) >= 3 and piece.tokens[1] not in [*answer, piece.tokens[0]]:
            return len(answer) + 1
        answer += piece.tokens
    pytest.fail("the drafter never had two tokens accepted")


@pytest.mark.parametrize("chain", [1, 2, 3, 8, 32])
@pytest.mark.parametrize("drafter", ["good", "random"])
@pytest.mark.parametrize("stock_kernels", [False, True])
def test_greedy_output_equals_plain_decoding(tiny, plain, drafter, chain, stock_kernels):
    drafter_file = getattr(tiny, drafter)
    with Engine(tiny.target, drafter_file, chain=chain, threads=1, stock_kernels=stock_kernels) as engine:
        for prompt in (PROMPT, PROMPT[:1], "Hello there"):
            result, expected = greedy(engine, prompt), greedy(plain, prompt)
            assert (result.tokens, result.text) == (expected.tokens, expected.text)
            assert result.stats.draft_n > 0
            assert drafter == "random" or 0 < result.stats.draft_n_accepted < result.stats.draft_n


def test_greedy_output_is_the_first_choice_of_transformers(tiny, speculating):
    answer = greedy(speculating).tokens
    logits = transformers_pass(tiny.folder, PROMPT + answer)[0][len(PROMPT) - 1 : -1]
    assert (logits.max(axis=1) - logits[np.arange(len(answer)), answer]).max() < 0.01


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0, "repeat_penalty": 1.5}, {"repeat_penalty": 1.3, "top_k": 3}]
)
def test_a_seed_and_penalties_give_the_same_text_with_and_without_drafts(speculating, plain, options):
    results = [speculating.generate(PROMPT, max_tokens=20, seed=seed, **options) for seed in range(5)]
    assert [r.tokens for r in results] == [
        plain.generate(PROMPT, max_tokens=20, seed=seed, **options).tokens for seed in range(5)
    ]
    assert sum(result.stats.draft_n_accepted for result in results) > 0
    assert len({tuple(result.tokens) for result in results}) == (1 if options.get("temperature") == 0 else 5)


def test_each_sampling_setting_has_its_effect(plain):
    def first_tokens(**options):
        wide_open = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0}
        return {
            plain.generate(PROMPT, max_tokens=1, seed=s, **wide_open | options).tokens[0] for s in range(80)
        }

    best = {greedy(plain).tokens[0]}
    assert len(first_tokens()) > 15
    assert len(first_tokens(top_k=3)) == 3
    assert first_tokens(top_p=0.0) == first_tokens(min_p=1.0) == first_tokens(temperature=1e-300) == best
    assert greedy(plain, PROMPT + list(best) + PROMPT, repeat_penalty=100).tokens[0] not in best


@pytest.fixture(scope="module")
def exact_distribution(tiny):
    """Of five tokens at temperature 1 with top-k 2."""
    probabilities = {}
    with LlamaModel(tiny.target) as model:
        context = TargetContext(model, cells=64, outputs=64)
        for choices in product(range(2), repeat=5):
            tokens, probability = [], 1.0
            for choice in choices:
                context.truncate(0, 0)
                logits = decode_all(context, PROMPT + tokens)[-1].astype(np.float64)
                top = np.argsort(-logits)[:2]
                probability *= np.exp(logits[top[choice]]) / np.exp(logits[top]).sum()
                tokens.append(int(top[choice]))
            probabilities[tuple(tokens)] = probability
    return probabilities


def fit_of_samples(engine, probabilities, draws=1000):
    options = {"max_tokens": 5, "temperature": 1, "top_k": 2, "top_p": 1, "min_p": 0}
    results = [engine.generate(PROMPT, seed=seed, **options) for seed in range(draws)]
    assert 0.2 < np.mean([result.stats.draft_n_accepted for result in results]) < 2.8
    counts = Counter(tuple(result.tokens) for result in results)
    assert counts.keys() <= probabilities.keys()
    return chisquare(
        [counts[key] for key in probabilities], [draws * p for p in probabilities.values()]
    ).pvalue


def test_sampled_output_has_the_targets_distribution(speculating, exact_distribution):
    assert fit_of_samples(speculating, exact_distribution) > 0.001


@pytest.mark.slow
def test_the_distribution_test_catches_acceptance_that_favours_drafts(
    speculating, exact_distribution, monkeypatch
):
    draw = Verified.draw

    def second_chance(self, node):
        token = draw(self, node)
        return token if self.plan.tree.child(node, token) is not None else draw(self, node)

    monkeypatch.setattr(Verified, "draw", second_chance)
    assert fit_of_samples(speculating, exact_distribution) < 1e-6


def test_the_token_limit_is_exact(speculating):
    whole = greedy(speculating).tokens
    for limit in range(30):
        result = greedy(speculating, max_tokens=limit)
        assert (result.tokens, result.finish_reason) == (whole[:limit], "length")


def test_nothing_after_eos_leaks_from_an_accepted_run(tiny, drafting, plain, tmp_path):
    whole, index = greedy(drafting).tokens, inside_an_accepted_run(drafting)
    target = edit_gguf(tiny.target, tmp_path / "target.gguf", {"tokenizer.ggml.eos_token_id": whole[index]})
    with Engine(target, tiny.good, chain=4, threads=1) as engine:
        result = greedy(engine)
    assert (result.tokens, result.finish_reason) == (whole[: index + 1], "stop")
    assert result.text == greedy(plain, max_tokens=index).text


def test_nothing_from_a_stop_string_on_leaks(speculating, plain):
    text = greedy(plain).text
    stops = {text[start : start + size] for start in range(len(text)) for size in (1, 3)}
    for stop in sorted(stop for stop in stops if "\ufffd" not in stop):
        pieces = list(speculating.stream(PROMPT, temperature=0, max_tokens=60, stop=[stop, "never"]))
        result = pieces[-1].result
        assert "".join(piece.text for piece in pieces) == result.text == text[: text.index(stop)]
        assert (result.tokens, result.finish_reason) == (greedy(plain, stop=stop).tokens, "stop")


def test_suppressed_tokens_are_never_drawn(tiny, plain, tmp_path):
    favourite = greedy(plain).tokens[0]
    target = edit_gguf(tiny.target, tmp_path / "target.gguf", {"tokenizer.ggml.suppress_tokens": [favourite]})
    with Engine(target, tiny.good, threads=1) as engine:
        assert favourite not in greedy(engine).tokens


@pytest.mark.parametrize("ctx_size", [13, 14, 17, 252, 256, 512])
@pytest.mark.parametrize("chain", [4, None])
def test_generation_reaches_the_very_end_of_the_context(tiny, ctx_size, chain):
    with Engine(tiny.target, tiny.good, chain=chain, ctx_size=ctx_size, threads=1) as engine:
        result = greedy(engine, max_tokens=None)
        assert (result.prompt_tokens + len(result.tokens), result.finish_reason) == (ctx_size, "length")
        assert len(greedy(engine, [7] * (ctx_size - 1)).tokens) == 1
        with pytest.raises(Eagle3Error, match=rf"{ctx_size} tokens.*raise -c"):
            engine.generate([7] * ctx_size)


def test_a_context_past_the_drafters_trained_length(tiny, plain, tmp_path):
    drafter = edit_gguf(tiny.good, tmp_path / "short.gguf", {"eagle3.context_length": 16})
    with Engine(tiny.target, drafter, threads=1) as engine:
        assert greedy(engine, PROMPT * 4).tokens == greedy(plain, PROMPT * 4).tokens


def test_statistics_follow_their_definitions(drafting, plain):
    pieces = list(drafting.stream(PROMPT, temperature=0, max_tokens=60))
    result, accepted = pieces[-1].result, [len(piece.tokens) - 1 for piece in pieces[1:]]
    stats, drafted_rounds = result.stats, len(accepted) - (accepted[-1] == 0)  # no draft for the last token
    assert [token for piece in pieces for token in piece.tokens] == result.tokens
    assert (stats.rounds, stats.draft_n_accepted) == (len(accepted), sum(accepted))
    assert stats.acceptance_length == 1 + sum(accepted) / len(accepted)
    by_depth = [sum(count > depth for count in accepted) for depth in range(4)]
    assert stats.acceptance_by_depth in (
        [n / rounds for n in by_depth] for rounds in (drafted_rounds, len(accepted))
    )
    assert stats.tokens_per_second == pytest.approx(59 / stats.seconds)
    stats = greedy(plain).stats
    assert (stats.rounds, stats.draft_n, stats.acceptance_length, stats.acceptance_by_depth) == (59, 0, 1, [])


def test_pieces_say_which_text_was_drafted(planned, plain):
    texts = [piece.text for piece in plain.stream(PROMPT, temperature=0, max_tokens=60)]
    pieces = list(planned.stream(PROMPT, temperature=0, max_tokens=60))
    assert any(piece.drafted_characters for piece in pieces)
    for piece in pieces:
        *drafted, drawn = (texts.pop(0) for _ in piece.tokens)
        assert (piece.text[: piece.drafted_characters], piece.text[piece.drafted_characters :]) == (
            "".join(drafted),
            drawn,
        )


def test_near_zero_acceptance_warns_once_with_likely_causes(tiny, drafting, caplog):
    greedy(drafting)
    assert not caplog.records
    with Engine(tiny.target, tiny.random, threads=1) as engine:
        greedy(engine)
        greedy(engine)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "near zero" in record.message
    assert "another model" in record.message


def test_an_engine_carries_nothing_from_one_prompt_to_the_next(speculating, plain):
    for prompt in (PROMPT, PROMPT, PROMPT[:5], PROMPT * 3):
        assert greedy(speculating, prompt).tokens == greedy(plain, prompt).tokens


def test_streams_may_be_abandoned_or_interleaved(speculating, plain):
    prompts = (PROMPT, PROMPT[::-1])
    abandoned = speculating.stream(PROMPT, temperature=0)
    next(abandoned)
    streams = [speculating.stream(prompt, temperature=0, max_tokens=30) for prompt in prompts]
    for prompt, pieces in zip(prompts, zip(*zip_longest(*streams), strict=True), strict=True):
        tokens = [token for piece in pieces if piece for token in piece.tokens]
        assert tokens == greedy(plain, prompt, max_tokens=30).tokens


def test_threads_take_turns(speculating, plain):
    prompts = [PROMPT[start:] for start in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: greedy(speculating, prompt, max_tokens=20).tokens, prompts))
    assert results == [greedy(plain, prompt, max_tokens=20).tokens for prompt in prompts]


def test_an_interrupt_in_mid_round_leaves_the_engine_usable(speculating, plain, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = speculating.stream(PROMPT, temperature=0)
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(Verified, "keep", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    assert greedy(speculating).tokens == greedy(plain).tokens


def test_a_closed_engine_says_so(tiny):
    engine = Engine(tiny.target, tiny.good, threads=1)
    stream = engine.stream(PROMPT)
    next(stream)
    engine.close()
    engine.close()
    for use in (lambda: next(stream), lambda: engine.generate("Hello"), lambda: engine.generate(PROMPT)):
        with pytest.raises(Eagle3Error, match="closed"):
            use()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"temperature": -1}, "--temp"),
        ({"temperature": float("nan")}, "--temp"),
        ({"temperature": None}, "--temp"),
        ({"top_p": 1.5}, "--top-p"),
        ({"top_k": 2.5}, "--top-k"),
        ({"repeat_penalty": 0}, "--repeat-penalty"),
        ({"seed": 10**400}, "--seed"),
        ({"max_tokens": -5}, "-n"),
        ({"stop": [""]}, "--stop"),
        ({"prompt": "", "raw": True}, "empty"),
        ({"prompt": "\udc80"}, "UTF-8"),
        ({"prompt": "x" * 10**7}, "characters"),
        ({"prompt": [tiny_models.VOCABULARY]}, "Token ids"),
        ({"prompt": []}, "messages"),
        ({"prompt": [{"role": "user"}]}, "messages"),
        ({"prompt": None}, "Give text"),
        ({"raw": True, "system": "Be brief."}, "--system"),
    ],
)
def test_bad_requests_are_refused_before_streaming_starts(plain, options, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        plain.stream(**{"prompt": "Hello"} | options)
