"""An ordinary model as the drafter, and a target's MTP head."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

import tiny_models
from architectures import make_target
from architectures_with_heads import WITH_HEADS, make_target_with_head
from crowds import assert_as_alone, crowd, text_of
from eagle3_convert import convert_target
from eagle3_convert.inspection import inspect
from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.bench.contenders import GREEDY, ask_engine, drafting_flags, start_peer_contender
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.run import evaluate_pair
from eagle3_gguf.drafters.mtp import drafter
from eagle3_gguf.drafters.stepping import WholeTextDrafter
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.text.prompt_files import read_prompts
from serving import CHAT, start_server
from support import PROMPT, assert_refused, chat_of, edit_gguf, greedy, read_gguf, run_cli, watch_plans


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    """They share the tiny target's embedding and head, and so often agree with it."""
    folder = tmp_path_factory.mktemp("small")
    return {name: make_target(name, tiny, folder) for name in ("qwen2", "gemma3", "qwen35", "mamba")}


@pytest.fixture(scope="module")
def headed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return {name: make_target_with_head(name, tiny, folder) for name in WITH_HEADS}


@pytest.mark.parametrize("options", [{"chain": 3}, {"no_lookup": True, "draft_window": 64}], ids=str)
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "qwen35", "mamba"])
def test_a_draft_model_leaves_the_text_alone_and_in_a_crowd(tiny, small, plain, architecture, options):
    with Engine(tiny.target, small[architecture], ctx_size=400, threads=1, parallel=3, **options) as engine:
        result = greedy(engine, text_of(0, 200), max_tokens=100)
        sequences = crowd(engine, 1)
    assert result.tokens == greedy(plain, text_of(0, 200), max_tokens=100).tokens
    assert 10 < result.stats.draft_n_accepted < result.stats.draft_n
    assert_as_alone(sequences, plain)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "qwen35", "mamba"])
def test_every_draft_is_what_that_model_would_say_itself(tiny, small, monkeypatch, architecture):
    plans = watch_plans(monkeypatch)
    with Engine(tiny.target, small[architecture], threads=1, chain=3) as engine:
        first = greedy(engine, PROMPT, max_tokens=20, cache_prompt=True)
        drafts = [plan.tree.tokens for plan in plans[1:]]
        turn = [*PROMPT, *first.tokens[:9], 7, 8]  # which cuts the drafter back
        second = greedy(engine, turn, max_tokens=20, cache_prompt=True)
        later = [plan.tree.tokens for plan in plans[len(drafts) + 2 :]]
    with Engine(small[architecture], no_draft=True, threads=1) as alone:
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


def test_a_draft_model_stays_within_its_trained_length(tiny, small, tmp_path, monkeypatch):
    short = edit_gguf(small["qwen2"], tmp_path / "short.gguf", {"qwen2.context_length": 128})
    positions, decode = [], LlamaDraftContext.decode
    monkeypatch.setattr(
        LlamaDraftContext,
        "decode",
        lambda self, batch, states: positions.extend(batch.positions) or decode(self, batch, states),
    )
    with Engine(tiny.target, short, threads=1, chain=32, draft_window=500) as engine:
        greedy(engine, text_of(0, 100), max_tokens=100)
    assert 64 < max(positions) < 128


def test_serve_takes_llama_servers_type_for_the_drafter(headed):
    with start_server("-m", headed["glm4moe"], "--spec-type", "draft-mtp", "--chain", 2, "-t", 1) as server:
        assert server.call(CHAT, chat_of(max_tokens=30))[1]["timings"]["draft_n_accepted"] > 0
    assert_refused(
        run_cli("serve", "-m", headed["glm4moe"], "--spec-type", "draft-dspark", "--port", 0), "not supported"
    )


def test_another_vocabulary_is_refused(tiny, tmp_path):
    tokens = read_gguf(tiny.target)[0]["tokenizer.ggml.tokens"]
    tokens[40], tokens[41] = tokens[41], tokens[40]
    other = edit_gguf(tiny.target, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    with pytest.raises(Eagle3Error, match=r"vocabularies differ, first at token 40.*same family"):
        Engine(tiny.target, other)


def test_every_architecture_whose_head_we_use_is_tested():
    assert sorted(drafter.ARCHITECTURES) == sorted(WITH_HEADS)


@pytest.mark.parametrize("architecture", WITH_HEADS)
def test_a_targets_own_head_drafts_unasked_and_leaves_the_text_alone(headed, architecture):
    path = headed[architecture]
    with Engine(path, no_draft=True, threads=1) as plain:
        with Engine(path, threads=1, no_lookup=True, ctx_size=400, parallel=2) as engine:
            assert engine.draft_type == "draft-mtp"
            result, sequences = greedy(engine, text_of(0, 150)), crowd(engine, 1, count=5)
        assert result.tokens == greedy(plain, text_of(0, 150)).tokens
        assert_as_alone(sequences, plain)
    assert 3 < result.stats.draft_n_accepted < result.stats.draft_n


def counts_beside_the_peer(engine, llama_server):
    ours, theirs = [], []
    for prompt in (text_of(seed, 3) for seed in range(12)):
        # A new server each time, since it pairs a text's first token with the last state of the text before.
        with ExitStack() as stack:
            theirs.append(
                start_peer_contender(llama_server, engine, GREEDY, drafting_flags(engine), stack)(prompt, 24)
            )
        ours.append(ask_engine(engine, GREEDY, prompt, 24))
    return [[(each.tokens, each.drafted, each.accepted) for each in side] for side in (ours, theirs)]


@pytest.mark.parametrize("architecture", ["qwen35", "glm4moe", "deepseek2", "mimo2", "draft model"])
def test_llama_server_drafts_the_same(tiny, small, headed, llama_server, architecture):
    files = (tiny.target, small["qwen2"]) if architecture == "draft model" else (headed[architecture],)
    with Engine(*files, threads=1, chain=3, ctx_size=256) as engine:
        ours, theirs = counts_beside_the_peer(engine, llama_server)
    assert sum(accepted for *_, accepted in ours) > 50
    assert sum(one == other for one, other in zip(ours, theirs, strict=True)) >= 11  # one may meet a near tie


def test_that_comparison_catches_a_head_that_misses_the_first_token(headed, llama_server, monkeypatch):
    opening = WholeTextDrafter.open
    monkeypatch.setattr(WholeTextDrafter, "open", lambda self, slot, token: opening(self, slot, 9))
    with Engine(headed["glm4moe"], threads=1, chain=3, ctx_size=256) as engine:
        ours, theirs = counts_beside_the_peer(engine, llama_server)
    assert sum(one == other for one, other in zip(ours, theirs, strict=True)) < 11


def test_a_head_can_be_declined_missing_or_in_a_file_of_its_own(tiny, headed, tmp_path):
    path, head = headed["qwen35"], make_target_with_head("qwen35", tiny, tmp_path, only_head=True)
    lost = dict.fromkeys(name for name in read_gguf(path)[1] if name.startswith("blk.8."))
    headless = edit_gguf(path, tmp_path / "headless.gguf", tensors=lost)
    assert [inspect(each)["has_mtp_head"] for each in (path, headless)] == [True, False]
    for files in ((path, "none"), (headless,)):
        with Engine(*files, threads=1) as engine:
            assert engine.draft_type is None
    with Engine(path, threads=1, chain=3) as whole, Engine(headless, head, threads=1, chain=3) as apart:
        assert greedy(whole).stats.acceptance_by_depth == greedy(apart).stats.acceptance_by_depth
    with pytest.raises(Eagle3Error, match="is a drafter, not a target"):
        Engine(head)
    with pytest.raises(Eagle3Error, match="head of a qwen35 model"):
        Engine(tiny.target, head)


def test_check_scores_them(tiny, small, headed):
    for files in ((tiny.target, small["qwen2"]), (headed["glm4moe"],)):
        with Engine(*files, threads=1, ctx_size=2048) as engine:
            findings = evaluate_pair(engine, read_prompts(BUNDLED_PROMPTS)[:3])
        assert findings.verdict == "sound"
