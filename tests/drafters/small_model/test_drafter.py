"""An ordinary model drafts for a target that has its vocabulary."""

import json

import numpy as np
import pytest

from eagle3_convert import convert_target
from eagle3_gguf import Engine
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from tests.support import tiny_models
from tests.support.commands import run_cli
from tests.support.crowds import assert_as_alone, crowd, text_of
from tests.support.generation import greedy, watch_plans
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("options", [{"chain": 3}, {"no_lookup": True, "draft_window": 64}], ids=str)
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "qwen35", "mamba"])
def test_a_draft_model_leaves_the_text_alone_and_in_a_crowd(tiny, small_models, plain, architecture, options):
    with Engine(
        tiny.target, small_models[architecture], ctx_size=400, threads=1, parallel=3, **options
    ) as engine:
        result = greedy(engine, text_of(0, 200), max_tokens=100)
        sequences = crowd(engine, 1)
    assert result.tokens == greedy(plain, text_of(0, 200), max_tokens=100).tokens
    assert 10 < result.stats.draft_n_accepted < result.stats.draft_n
    assert_as_alone(sequences, plain)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "qwen35", "mamba"])
def test_every_draft_is_what_that_model_would_say_itself(tiny, small_models, monkeypatch, architecture):
    plans = watch_plans(monkeypatch)
    with Engine(tiny.target, small_models[architecture], threads=1, chain=3) as engine:
        first = greedy(engine, PROMPT, max_tokens=20, cache_prompt=True)
        drafts = [plan.tree.tokens for plan in plans[1:]]
        turn = [*PROMPT, *first.tokens[:9], 7, 8]  # which cuts the drafter back
        second = greedy(engine, turn, max_tokens=20, cache_prompt=True)
        later = [plan.tree.tokens for plan in plans[len(drafts) + 2 :]]
    with Engine(small_models[architecture], no_draft=True, threads=1) as alone:
        for text, known, chains in (
            (PROMPT + first.tokens, len(PROMPT) + 1, drafts),
            (turn + second.tokens, len(turn) + 1, later),
        ):
            assert len(chains) > 4
            for root, *chain in chains:
                assert root == text[known - 1]
                assert chain == greedy(alone, text[:known], max_tokens=len(chain)).tokens
                known += 1 + int(np.cumprod(np.equal(chain, text[known : known + len(chain)])).sum())


def test_a_model_that_drafts_for_itself_is_always_right(tiny):
    done = run_cli(
        "generate",
        "Hi",
        "-m",
        tiny.target,
        "-md",
        tiny.folder.as_posix() + ":f32",
        "--chain",
        4,
        "-n",
        41,
        "--temp",
        0,
        "--json",
    )
    assert json.loads(done.stdout)["stats"]["acceptance_length"] == 5, done.stderr
    with Engine(tiny.target, tiny.target, chain=4, threads=1) as engine:
        assert greedy(engine, max_tokens=41).stats.acceptance_length == 5


@pytest.mark.parametrize("size", [272, 320])
def test_vocabularies_may_differ_in_their_padding(tiny, plain, tmp_path, size):
    model = tiny_models.target(vocab_size=size)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        model.tensors[name][:272] = tiny.model.tensors[name][:272]
    convert_target(model.save(tmp_path / "padded"), tmp_path / "padded.gguf", "f32")
    with Engine(tiny.target, tmp_path / "padded.gguf", threads=1, chain=3) as engine:
        result = greedy(engine, [*PROMPT, 287], max_tokens=150)
    assert result.tokens == greedy(plain, [*PROMPT, 287], max_tokens=150).tokens
    assert result.stats.draft_n_accepted > 10


def test_a_draft_model_stays_within_its_trained_length(tiny, small_models, tmp_path, monkeypatch):
    short = edit_gguf(small_models["qwen2"], tmp_path / "short.gguf", {"qwen2.context_length": 128})
    positions, decode = [], LlamaDraftContext.decode
    monkeypatch.setattr(
        LlamaDraftContext,
        "decode",
        lambda self, batch, states: positions.extend(batch.positions) or decode(self, batch, states),
    )
    with Engine(tiny.target, short, threads=1, chain=32, draft_window=500) as engine:
        greedy(engine, text_of(0, 100), max_tokens=100)
    assert 64 < max(positions) < 128
