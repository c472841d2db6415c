"""An assistant's drafts are those of transformers, at every node, whatever else is in the target's cache."""

import numpy as np
import pytest
import torch

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.recording import Recorder
from eagle3_gguf.check.run import evaluate_pair
from eagle3_gguf.check.scoring import SCORED_DEPTH, Scorer
from eagle3_gguf.drafters.assistant.drafter import AssistantDrafter
from eagle3_gguf.llama.footprint import DRAFTER
from eagle3_gguf.llama.taps import FINAL_STATE
from eagle3_gguf.text.prompt_files import read_prompts
from tests.support import tiny_assistants
from tests.support.crowds import assert_as_alone, crowd, finish, start, text_of
from tests.support.draft_trace import relative_error
from tests.support.generation import greedy, watch_plans
from tests.support.gguf_files import edit_gguf

TOLERANCE = 0.01  # in standard deviations of the logits, for an F16 cache


@pytest.fixture(scope="module")
def reference(gemma):
    """Gives a function from a text and a path of drafts after it to transformers' logits."""
    from transformers import Gemma4AssistantForCausalLM, Gemma4ForCausalLM

    target = Gemma4ForCausalLM.from_pretrained(gemma.model.save(gemma.target.parent / "target"))
    assistant = Gemma4AssistantForCausalLM.from_pretrained(gemma.assistant_folder)

    @torch.no_grad()
    def logits(text, path):
        done = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        state, shared = done.last_hidden_state[:, -1:], dict(done.shared_kv_states)
        # The root is part of the window, though it has no keys yet.
        sliding = shared[tiny_assistants.SLIDING]
        shared[tiny_assistants.SLIDING] = [each[:, :, 1 - tiny_assistants.WINDOW :] for each in sliding]
        for token in (text[-1], *path):
            output = assistant(
                inputs_embeds=torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=shared,
            )
            state = output.last_hidden_state
        return output.logits[0, 0].numpy()

    return logits


def drafted_nodes(gemma, monkeypatch, assistant=None, **options):
    """Runs two requests at once and one from the prompt cache. Returns each node's text, path and logits."""
    nodes, paths, sequences = [], {}, []
    begin, deepen = AssistantDrafter.begin, AssistantDrafter.deepen

    def record(drafter, new_paths):
        paths.update(new_paths)
        rows = [(slot, path) for slot in new_paths for path in new_paths[slot]]
        for row, (slot, path) in enumerate(rows):
            (text,) = [each.tokens for each in sequences if each.slot == slot and not each.ended]
            nodes.append((list(text), path, drafter.context.logits(row).copy()))

    def begin_and_record(self, slots):
        guesses = begin(self, slots)
        record(self, {slot: [()] for slot in slots})
        return guesses

    def deepen_and_record(self, steps):
        guesses = deepen(self, steps)
        record(self, {slot: [(*paths[slot][up], token) for up, token in steps[slot]] for slot in steps})
        return guesses

    monkeypatch.setattr(AssistantDrafter, "begin", begin_and_record)
    monkeypatch.setattr(AssistantDrafter, "deepen", deepen_and_record)
    options = {"threads": 1, "ctx_size": 256, "parallel": 2, "no_lookup": True} | options
    with Engine(gemma.target, assistant or gemma.assistant, **options) as engine:
        sequences += [start(engine, text_of(0, 40), 8), start(engine, text_of(1, 5), 8)]
        finish(engine, sequences)
        sequences.append(start(engine, text_of(0, 30) + text_of(2, 3), 6))
        finish(engine, sequences)
    assert sequences[-1].tally.cached_tokens > 20
    return nodes


def worst_error(nodes, reference):
    return max(relative_error(logits, reference(text, path)) for text, path, logits in nodes)


@pytest.mark.parametrize("options", [{}, {"stock_kernels": True, "flash_attn": False}], ids=["ours", "stock"])
def test_every_node_of_a_tree_matches_transformers(gemma, reference, monkeypatch, options):
    nodes = drafted_nodes(gemma, monkeypatch, **options)
    depths = [(tuple(text), len(path)) for text, path, _ in nodes]
    assert {depth for _, depth in depths} >= {0, 1, 2, 3}
    assert len(set(depths)) < len(depths)  # Some depth has several nodes.
    assert worst_error(nodes, reference) < TOLERANCE


def _first_state(monkeypatch):
    observe = AssistantDrafter.observe
    monkeypatch.setattr(
        AssistantDrafter, "observe", lambda self, slot, tokens, rows: observe(self, slot, tokens, rows[::-1])
    )


def _one_lane(monkeypatch):
    expand = AssistantDrafter._expand

    def on_lane_zero(self, tokens, states):
        for each in self._slots:
            each.lane = 0
        return expand(self, tokens, states)

    monkeypatch.setattr(AssistantDrafter, "_expand", on_lane_zero)


def _swapped_parents(monkeypatch):
    expand = AssistantDrafter._expand
    monkeypatch.setattr(
        AssistantDrafter, "_expand", lambda self, tokens, rows: expand(self, tokens, rows[::-1])
    )


@pytest.mark.parametrize("plant", [_first_state, _one_lane, _swapped_parents])
def test_that_comparison_catches_a_miswired_drafter(gemma, reference, monkeypatch, plant):
    plant(monkeypatch)
    nodes = drafted_nodes(gemma, monkeypatch, chain=2)
    assert worst_error(nodes[:12], reference) > 5 * TOLERANCE


@pytest.mark.parametrize(("key", "value"), [("rope.freq_base", 500.0), ("attention.sliding_window", 15)])
def test_that_comparison_catches_a_wrong_setting(gemma, reference, monkeypatch, tmp_path, key, value):
    wrong = edit_gguf(gemma.assistant, tmp_path / "wrong.gguf", {f"gemma4-assistant.{key}": value})
    assert worst_error(drafted_nodes(gemma, monkeypatch, wrong, chain=1), reference) > 2 * TOLERANCE


def test_a_quantised_cache_is_read_as_the_target_wrote_it(gemma, reference, monkeypatch):
    nodes = drafted_nodes(gemma, monkeypatch, chain=1, cache_type_k="q8_0", cache_type_v="q8_0")
    assert worst_error(nodes, reference) < 5 * TOLERANCE


@pytest.mark.parametrize("small_cache", [False, True])
def test_a_crowd_gets_the_text_of_plain_decoding(gemma, monkeypatch, small_cache):
    plans = watch_plans(monkeypatch)
    with Engine(gemma.target, no_draft=True, threads=1) as plain:
        monkeypatch.setattr("eagle3_gguf.loading.sizing.wants_small_cache", lambda *_: small_cache)
        with Engine(
            gemma.target, gemma.assistant, threads=1, ctx_size=800, parallel=2, batch_size=128
        ) as engine:
            assert engine.draft_type == "draft-mtp"
            sequences = [start(engine, text_of(0, 600), 150)]  # A small cache must recycle its cells.
            finish(engine, sequences)
            sequences += crowd(engine, 1, count=6)
        assert all(plan.tree.is_chain for plan in plans if plan.tree) == small_cache
        assert_as_alone(sequences, plain)
    assert sum(each.tally.stats(0).draft_n_accepted for each in sequences) > 30


def test_probes_keep_scoring_an_assistant_that_is_too_costly_to_use(gemma, monkeypatch):
    probed, rehearse = [], AssistantDrafter.rehearse
    monkeypatch.setattr("tests.support.fixed_costs.FixedCosts.curve", "steep")
    monkeypatch.setattr("eagle3_gguf.decoding.planning.backoff._MAX_PROBE_INTERVAL", 1)
    monkeypatch.setattr(AssistantDrafter, "rehearse", lambda *given: probed.extend(rehearse(*given)) or [])
    with Engine(gemma.target, gemma.assistant, threads=1, ctx_size=512, no_lookup=True) as engine:
        greedy(engine, max_tokens=400)
    assert len(probed) > 10
    assert np.mean([guesses[0][0] == token for guesses, token in probed]) > 0.3


def test_check_scores_what_generation_would_accept(gemma):
    with Engine(gemma.target, gemma.assistant, threads=1, ctx_size=512, chain=SCORED_DEPTH) as engine:
        recorder = Recorder(engine.prompter, [FINAL_STATE], 1)
        result = greedy(engine, prompt := text_of(3, 20), max_tokens=60)
        score = Scorer(recorder.context, 0, 1, 512).score(
            gemma.assistant, [recorder.record(prompt, result.tokens)]
        )
        (accepted,), step, total = score.accepted, 0, 0
        while step < len(accepted):
            step, total = step + accepted[step] + 1, total + accepted[step]
        assert 10 < total <= result.stats.draft_n_accepted < total + SCORED_DEPTH
        findings = evaluate_pair(engine, read_prompts(BUNDLED_PROMPTS)[:2])
    assert (findings.verdict, findings.faults) == ("sound", [])


def test_the_estimate_counts_its_weights_and_no_second_cache(gemma):
    def drafter_bytes(ctx_size):
        with Engine(gemma.target, gemma.assistant, threads=1, ctx_size=ctx_size) as engine:
            return sum(size for (_, part), size in engine.fit.footprint.items() if part == DRAFTER)

    short, long = drafter_bytes(256), drafter_bytes(2048)
    assert short > gemma.assistant.stat().st_size
    assert long - short < (2048 - 256) * 2 * 2 * 128  # less than one layer's keys and values


def test_on_another_device_it_drafts_the_same(gemma, reference, workers, worker_names, monkeypatch):
    devices = {"rpc": workers, "device": worker_names[0], "device_draft": worker_names[1]}
    assert worst_error(drafted_nodes(gemma, monkeypatch, chain=3, **devices), reference) < TOLERANCE
