"""Drafting works on targets with no taps, with experts, with a sliding window or with a recurrent state."""

import numpy as np
import pytest

from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES
from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.architectures import ARCHITECTURES, RECURRENT, make_target
from tests.support.crowds import assert_as_alone, crowd, text_of
from tests.support.generation import decode_all, greedy, watch_plans
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT, chat_of
from tests.support.serving import CHAT, start_server
from tests.support.systems import needs_kernels, tapping


@pytest.fixture(scope="module")
def targets(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return {name: make_target(name, tiny, folder) for name in ARCHITECTURES}


@pytest.mark.parametrize("options", [{"chain": 3}, {}, {"stock_kernels": True}], ids=str)
# Gemma 2's head is its embedding, which the tiny drafter cannot match. The kernels' tests draft for it.
@pytest.mark.parametrize("architecture", tapping(name for name in ARCHITECTURES if name != "gemma2"))
def test_partly_accepted_drafts_give_plain_decodings_answer(tiny, targets, architecture, options):
    path = targets[architecture]
    with (
        Engine(path, tiny.good, threads=1, no_lookup=True, **options) as engine,
        Engine(path, no_draft=True, threads=1) as plain,
    ):
        for prompt in (PROMPT, text_of(0, 750)):
            result = greedy(engine, prompt, max_tokens=80)
            assert result.tokens == greedy(plain, prompt, max_tokens=80).tokens
            assert 3 < result.stats.draft_n_accepted < result.stats.draft_n


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"chain": 3}, {}], ids=str)
@pytest.mark.parametrize("architecture", tapping(["qwen2", "gemma3", *RECURRENT]))
def test_so_does_a_crowd(tiny, targets, architecture, options):
    path = targets[architecture]
    with (
        Engine(path, tiny.good, ctx_size=400, threads=1, parallel=3, **options) as engine,
        Engine(path, no_draft=True, threads=1) as plain,
    ):
        sequences = crowd(engine, 1, count=30)
        assert_as_alone(sequences, plain)
    assert any(each.tally.cached_tokens for each in sequences)


@pytest.mark.parametrize("architecture", ["qwen35", "lfm2"])
def test_a_hybrid_that_llama_cpp_cannot_take_back_is_restored_from_a_copy(
    tiny, targets, monkeypatch, architecture
):
    restored, restore, create = [], Target._restore, TargetContext.__init__
    monkeypatch.setattr(
        TargetContext, "__init__", lambda *given, **named: create(*given, **named | {"undo_depth": 0})
    )
    monkeypatch.setattr(Target, "_restore", lambda *given: restored.append(restore(*given)))
    path = targets[architecture]
    with (
        Engine(path, tiny.good, threads=1, parallel=2) as engine,
        Engine(path, no_draft=True, threads=1) as plain,
    ):
        assert greedy(engine, text_of(0, 750)).tokens == greedy(plain, text_of(0, 750)).tokens
        assert len(restored) > 5
        assert_as_alone(crowd(engine, 3), plain)


@needs_kernels
def test_the_comparison_catches_a_lost_state(tiny, targets, monkeypatch):
    with Engine(targets["mamba"], tiny.good, threads=1, chain=3) as engine:
        expected = greedy(engine).tokens
        monkeypatch.setattr(Target, "_restore", lambda self, slot, saved: self.context.truncate(slot, 0))
        assert greedy(engine).tokens != expected


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tapping(RECURRENT))
def test_a_recurrent_target_goes_on_across_turns_in_the_server(tiny, targets, architecture):
    path, messages, reused = targets[architecture], [], []
    with (
        start_server("-m", path, "-md", tiny.good, "-t", 1, "-np", 1, "--chain", 3) as server,
        Engine(path, no_draft=True, threads=1) as plain,
    ):
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}"})
            reply = server.call(CHAT, chat_of(messages=messages, max_tokens=40))[1]
            assert reply["choices"][0]["message"]["content"] == greedy(plain, messages, max_tokens=40).text
            assert 0 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]
            reused.append((reply["usage"]["prompt_tokens"], reply["timings"]["cache_n"]))
            # Clients often send back another answer than was given, such as one without its reasoning.
            messages.append({"role": "assistant", "content": "Shorter."})
            server.call(CHAT, chat_of("Something else", max_tokens=3))
    assert [cached for _, cached in reused] == [0, *(length - 8 for length, _ in reused[:-1])]


@needs_kernels
def test_when_memory_is_short_a_sliding_window_keeps_a_small_cache_and_chains(
    tiny, targets, monkeypatch, caplog
):
    path, plans = targets["gemma3"], watch_plans(monkeypatch)
    with Engine(path, no_draft=True, threads=1) as plain:
        monkeypatch.setattr("eagle3_gguf.loading.sizing.available_memory", lambda: 2e6)
        caplog.set_level("DEBUG", "eagle3_gguf")
        with Engine(path, tiny.good, threads=1, parallel=2, batch_size=128) as engine:
            result = greedy(engine, text_of(0, 900), max_tokens=400, cache_prompt=True)
            sequences = crowd(engine, 2)
        assert result.tokens == greedy(plain, text_of(0, 900), max_tokens=400).tokens
        assert_as_alone(sequences, plain)
    assert "SWA KV cache, size = 256 cells" in caplog.text
    assert result.stats.draft_n_accepted > 20
    assert all(plan.tree.is_chain for plan in plans if plan.tree)
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: 2e7)
    with pytest.raises(Eagle3Error, match="Lower -c"):
        Engine(path, ctx_size=100_000)


def taps_of(model, tokens, taps):
    with TargetContext(model, cells=len(tokens), outputs=len(tokens), taps=taps, threads=2) as context:
        return decode_all(context, tokens), context.features(range(len(tokens)))


@needs_kernels
@pytest.mark.parametrize("stock_kernels", [False, True])
def test_on_smollm_the_callbacks_taps_equal_the_native_ones(smollm, monkeypatch, stock_kernels):
    tokens, taps = smollm.tokenize("Why is the sky blue?"), (27, 1, 2, 15, 29, 2)
    with LlamaModel(smollm.model_path, 0, stock_kernels=stock_kernels) as model:
        native = taps_of(model, tokens, taps)
        monkeypatch.setattr("eagle3_gguf.llama.target_context.TAPPED_ARCHITECTURES", ())
        caught = taps_of(model, tokens, taps)
    assert np.array_equal(native[0], caught[0])
    assert np.array_equal(native[1], caught[1])


@needs_kernels
def test_a_tap_that_the_callback_cannot_reach_is_refused(tiny, targets, tmp_path):
    assert not {"qwen2", "gemma3", "phi3", "mamba"} & TAPPED_ARCHITECTURES
    drafter = edit_gguf(tiny.good, tmp_path / "first.gguf", {"eagle3.target_layers": [0, 4, 5]})
    with pytest.raises(Eagle3Error, match=r"qwen2.*no taps"):
        Engine(targets["qwen2"], drafter)
