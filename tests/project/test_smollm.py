"""SmolLM2-135M and its bundled drafters work from end to end."""

import json

import numpy as np
import pytest

from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.eagle3.drafter import Eagle3Drafter
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.models.defaults import EXAMPLE_DRAFTER
from eagle3_gguf.text.prompt_files import read_prompts
from scripts.compare_plain import compare
from tests.support.commands import run_cli
from tests.support.decoders import open_model
from tests.support.systems import needs_kernels

PROMPTS = [case.prompt for case in read_prompts(BUNDLED_PROMPTS) if case.task in ("chat", "code", "maths")]
EDITS = [case.prompt for case in read_prompts(BUNDLED_PROMPTS.with_name("edit-prompts.jsonl"))]


def acceptance_length(engine):
    stats = [engine.generate(prompt, temperature=0, max_tokens=48).stats for prompt in PROMPTS]
    return 1 + sum(each.draft_n_accepted for each in stats) / sum(each.rounds for each in stats)


def test_a_drafter_given_alone_is_for_this_model(smollm):
    flags = ["-md", EXAMPLE_DRAFTER, "--temp", 0, "-n", 40, "--json"]
    done = run_cli("generate", "What is the capital of France?", *flags)
    reply = json.loads(done.stdout)
    assert "Paris" in reply["text"]
    assert reply["stats"]["draft_n_accepted"] > 0


def test_an_answer_ends_at_eos(smollm):
    result = smollm.generate("Reply with one word: yes or no. Is water wet?", temperature=0, max_tokens=200)
    assert (result.finish_reason, result.tokens[-1]) == ("stop", 2)
    assert "<|im_end|>" not in result.text


def test_the_bundled_drafter_keeps_its_acceptance_and_wrong_taps_would_not(smollm, tmp_path):
    floor = 2.05
    assert acceptance_length(smollm) > floor
    rewire(smollm.draft_path, miswired := tmp_path / "d.gguf", Overrides(taps=(29, 22, 2)))
    with Engine(smollm.model_path, miswired, ctx_size=512, chain=3) as engine:
        assert acceptance_length(engine) < floor


@pytest.mark.slow
def test_so_does_the_one_that_is_bundled_whole(smollm):
    with Engine(smollm.model_path, EXAMPLE_DRAFTER, ctx_size=512, chain=3) as engine:
        assert acceptance_length(engine) > 1.85
    assert engine.draft_window == DEFAULT_DRAFT_WINDOW < smollm.draft_window


@needs_kernels  # llama.cpp's can part at a near-tie
def test_greedy_output_equals_plain_decoding(smollm):
    with Engine(smollm.model_path, no_draft=True, ctx_size=512) as plain:
        for prompt in PROMPTS[::2]:
            ours, expected = (e.generate(prompt, temperature=0, max_tokens=48) for e in (smollm, plain))
            assert ours.tokens == expected.tokens


@needs_kernels
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_trees_give_plain_decodings_bits_on_our_kernels(smollm, temperature):
    options = {"model": smollm.model_path, "ctx_size": 512}
    with Engine(**options) as engine, Engine(no_draft=True, **options) as plain:
        for prompt in (PROMPTS[0], PROMPTS[5], EDITS[1]):
            result = compare(engine, plain, prompt, temperature=temperature, seed=1, max_tokens=40)
            assert (result.parted, result.rounding) == (False, 0)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_on_stock_kernels_answers_part_only_at_close_calls(smollm, temperature):
    options = {"model": smollm.model_path, "ctx_size": 512, "stock_kernels": True}
    with Engine(**options) as engine, Engine(no_draft=True, **options) as plain:
        for prompt in PROMPTS[:2]:
            result = compare(engine, plain, prompt, temperature=temperature, seed=1, max_tokens=32)
            assert result.rounding < 2
            assert result.variation < 0.15
            assert temperature or result.gap < 0.5


def test_an_edit_is_mostly_looked_up(smollm):
    with Engine(smollm.model_path, "none", ctx_size=512) as engine:
        assert engine.generate(EDITS[4], temperature=0, max_tokens=80).stats.acceptance_length > 3


@pytest.mark.slow
def test_the_window_keeps_acceptance_up_after_4096_tokens(smollm):
    """The drafter is asked after each token of the same answers, so that only the context differs."""
    turns = [smollm.tokenize(prompt) for prompt in PROMPTS[::2]]
    turns = [turn + smollm.generate(turn, temperature=0, max_tokens=48).tokens for turn in turns]
    history = smollm.tokenize("\n\n".join(EDITS + PROMPTS)) * 3
    with LlamaModel(smollm.model_path) as target, open_model(EXAMPLE_DRAFTER) as model:
        context = TargetContext(target, cells=4600, taps=(2, 15, 27), threads=smollm.threads)
        drafter_context = Eagle3Context(model, context, cells=4600, threads=smollm.threads)

        def read(tokens, start):
            context.truncate(0, start)
            batch = Batch()
            batch.extend(tokens, start, [0], output=False)
            context.decode(batch)
            return context.features(range(len(tokens)))

        def right_guesses(before, earlier, window):
            drafter, right = Eagle3Drafter(drafter_context, window=window), 0
            for turn in turns:
                text, features = before + turn, np.concatenate([*earlier, read(turn, len(before))])
                drafter.truncate(0, 0)
                drafter.observe(0, text[1:-40], features[:-41])
                for at in range(-40, -1):
                    drafter.observe(0, [text[at]], features[at - 1 : at])
                    right += drafter.begin([0])[0][0][0] == text[at + 1]
            return right

        short = right_guesses([], [], DEFAULT_DRAFT_WINDOW)
        earlier = [read(history[start : start + 512], start) for start in range(0, 4096, 512)]
        windowed, whole = (
            right_guesses(history[:4096], earlier, size) for size in (DEFAULT_DRAFT_WINDOW, 4600)
        )
    assert windowed > 0.85 * short > whole


def test_characters_split_across_tokens_stream_whole(smollm):
    pieces = list(smollm.stream("🦙 日本語\n" * 12 + "🦙", raw=True, temperature=0, max_tokens=40))
    text = "".join(piece.text for piece in pieces)
    assert text == pieces[-1].result.text
    assert "🦙 日本語" in text
    assert "\ufffd" not in text[:-1]
