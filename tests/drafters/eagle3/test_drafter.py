"""EAGLE-3's drafts are those of the float32 reference, given hidden states from transformers."""

import numpy as np
import pytest
import torch

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.writers import writer
from eagle3_gguf import Engine
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.eagle3.drafter import Eagle3Drafter
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support import tiny_models
from tests.support.decoders import build_drafter, open_model
from tests.support.draft_trace import errors_by_depth, trace_drafts
from tests.support.eagle3_drafters import (
    LLAMA3,
    TAPS,
    TOLERANCE,
    assert_guesses_match,
    converted,
    draft_errors,
    reference_for,
    true_features,
)
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("norm_before_residual", [False, True])
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param({}, id="reduced head, borrowed embedding"),
        pytest.param({"embedding": True}, id="reduced head, own embedding"),
        pytest.param({"reduced": False}, id="whole head"),
        pytest.param({"head": False}, id="both borrowed"),
        pytest.param({"head": False, "embedding": True}, id="borrowed head, own embedding"),
        pytest.param({"num_key_value_heads": 4}, id="ungrouped heads"),
        pytest.param({"num_key_value_heads": 1, "head_dim": 16}, id="one small kv head"),
        pytest.param({"embedding": True, "hidden_size": 32}, id="narrower than the target"),
        pytest.param({"rope_scaling": LLAMA3}, id="llama3 rope"),
        pytest.param({"rope_scaling": {"type": "linear", "factor": 4}}, id="linear rope"),
        pytest.param({"rope_theta": None, "rope_parameters": {"rope_theta": 50.0}}, id="new rope spelling"),
    ],
)
def test_draft_logits_match_the_reference(tiny, tmp_path, variant, norm_before_residual, graph):
    checkpoint = tiny_models.drafter(tiny.model, norm_before_residual=norm_before_residual, **variant)
    assert max(draft_errors(tiny, *converted(checkpoint, tiny, tmp_path), graph=graph)) < TOLERANCE


def test_each_dialect_taps_the_layers_that_its_trainer_means(tiny, tmp_path):
    ids, base = [1, 3, 6], tiny_models.drafter(tiny.model)
    angelslim = {"architectures": ["Eagle3LlamaForCausalLM"], "aux_hidden_states_layer_ids": ids}
    cases = [
        (tiny_models.drafter(tiny.model, eagle_config={"eagle_aux_hidden_state_layer_ids": ids}), (2, 4, 7)),
        (tiny_models.drafter(tiny.model, **angelslim), (2, 4, 7)),
        (
            tiny_models.as_speculators(base, eagle_aux_hidden_state_layer_ids=ids, norm_before_residual=True),
            ids,
        ),
        (tiny_models.drafter(tiny.model, architectures=["LlamaForCausalLM"], rope_theta=None), TAPS),
    ]
    for checkpoint, taps in cases:
        assert max(draft_errors(tiny, *converted(checkpoint, tiny, tmp_path), taps)) < TOLERANCE


def test_a_tied_head_is_borrowed_from_the_embedding(tmp_path, graph):
    model = tiny_models.target(tie_word_embeddings=True)
    convert_target(model.save(tmp_path / "target"), tmp_path / "target.gguf", "f32")
    folder = tiny_models.drafter(model, head=False).save(tmp_path / "drafter")
    trace = trace_drafts(tmp_path / "target.gguf", folder.with_name("drafter:f32"), PROMPT, graph=graph)
    features = true_features(tmp_path / "target", trace.tokens)
    assert max(errors_by_depth(trace, reference_for(folder, model), features)) < TOLERANCE


@pytest.mark.parametrize(
    ("outtype", "tolerance"), [("f16", 0.02), ("bf16", 0.1), ("q8_0", 0.25), ("q4_0", 2.5)]
)
def test_smaller_types_stay_close(tiny, tmp_path, outtype, tolerance):
    assert (
        max(draft_errors(tiny, *converted(tiny_models.drafter(tiny.model), tiny, tmp_path, outtype)))
        < tolerance
    )


def test_drafts_leave_no_trace_whether_accepted_or_rejected(tiny, graph):
    trace = trace_drafts(tiny.target, tiny.good, PROMPT, rounds=25)
    assert {1, 2, 3} <= set(np.diff(sorted(trace.drafts)))  # rounds that accepted none, one and two
    assert max(draft_errors(tiny, tiny.good_folder, tiny.good, rounds=25, graph=graph)) < TOLERANCE


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 16, 17, 41])
def test_a_prompt_read_in_pieces_drafts_the_same(tiny, length, graph):
    prompt = list(range(50, 50 + length))
    assert (
        max(draft_errors(tiny, tiny.random_folder, tiny.random, prompt=prompt, batch_size=8, graph=graph))
        < TOLERANCE
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [65, 513, 1025])
def test_prompts_just_past_the_real_batch_sizes(tiny, length, graph):
    prompt = np.random.default_rng(length).integers(3, 259, length).tolist()
    assert (
        max(draft_errors(tiny, tiny.random_folder, tiny.random, prompt=prompt, graph=graph)) < 3 * TOLERANCE
    )


@pytest.fixture
def drafter(tiny):
    with LlamaModel(tiny.target) as target, open_model(tiny.random) as model:
        yield Eagle3Drafter(Eagle3Context(model, TargetContext(target, cells=64), cells=256, lanes=2))


def test_batched_prefill_equals_stepping(tiny, drafter):
    tokens = list(range(20, 111))
    features = true_features(tiny.folder, tokens)[:-1]
    drafter.observe(0, tokens[1:], features)
    batched = drafter.propose({0: 4})[0]
    for position in range(len(features)):
        drafter.observe(1, tokens[position + 1 : position + 2], features[position : position + 1])
        stepped = drafter.propose({1: 4})[1]
    assert stepped.tokens == batched.tokens
    np.testing.assert_allclose(stepped.scores, batched.scores, rtol=0.02)
    assert drafter.context.cached(0) == drafter.context.cached(1) == len(features)


@pytest.mark.parametrize("drafted_before", [False, True])
def test_a_drafter_cut_back_scores_paths_as_the_reference_does(tiny, drafter, drafted_before):
    features = true_features(tiny.folder, PROMPT)
    drafter.observe(0, [*PROMPT[1:6], 5, 6, 7], features[:8])
    if drafted_before:
        drafter.propose({0: 2})
    drafter.truncate(0, 5)
    drafter.observe(0, PROMPT[6:], features[5:-1])
    tree = drafter.propose({0: 3})[0]
    reference = reference_for(tiny.random_folder, tiny.model)
    best = reference.rollout(PROMPT, torch.tensor(features[:-1]), tree.tokens[1:-1]).softmax(-1).max(-1)
    assert tree.tokens == [PROMPT[-1], *best.indices.tolist()]
    np.testing.assert_allclose(tree.scores[1:], best.values.cumprod(0), rtol=0.02)


@pytest.fixture(params=["ours", "stock"])
def open_drafter(tiny, request, graph):
    stock = request.param == "stock"
    with (
        LlamaModel(tiny.target, stock_kernels=stock) as target,
        open_model(tiny.random, stock_kernels=stock, placement=Placement(draft_graph=graph)) as model,
    ):
        sizes = {"slots": 2, "positions": 128, "drafts": 4, "threads": 1, "width": 4}
        yield lambda window=512: build_drafter(model, TargetContext(target, cells=64), window=window, **sizes)


@pytest.mark.parametrize("seed", range(5))
def test_every_node_of_a_tree_is_scored_as_the_reference_scores_its_path(tiny, open_drafter, seed):
    random, drafter = np.random.default_rng(seed), open_drafter()
    reference = reference_for(tiny.random_folder, tiny.model)
    texts = {slot: random.integers(3, 259, 40).tolist() for slot in (0, 1)}
    features = {slot: true_features(tiny.folder, text) for slot, text in texts.items()}
    seen = 0
    for length in (30, 31, 34, 39):  # each tree must leave no trace on the next
        for slot, text in texts.items():
            drafter.observe(slot, text[seen + 1 : length + 1], features[slot][seen:length])
        seen, paths = length, {slot: [[]] for slot in texts}
        guesses = {slot: [first] for slot, first in drafter.begin(texts).items()}
        for _ in range(4):
            steps = {}
            for slot, text in texts.items():
                for path, its_guesses in zip(paths[slot], guesses[slot], strict=True):
                    logits = reference.rollout(
                        text[: length + 1], torch.tensor(features[slot][:length]), path
                    )
                    assert_guesses_match(its_guesses, logits[-1])
                parents = random.integers(len(paths[slot]), size=random.integers(1, 5)).tolist()
                steps[slot] = [(parent, int(random.integers(3, 259))) for parent in parents]
                paths[slot] = [[*paths[slot][parent], token] for parent, token in steps[slot]]
            guesses = drafter.deepen(steps)


def test_past_its_window_a_drafter_reads_the_opening_and_the_latest(tiny, open_drafter):
    drafter, reference = open_drafter(window=64), reference_for(tiny.random_folder, tiny.model)
    text = np.random.default_rng(0).integers(3, 259, 400).tolist()
    features, seen = true_features(tiny.folder, text), 0

    def check(length, first_recent):
        nonlocal seen
        drafter.observe(1, text[seen + 1 : length + 1], features[seen:length])
        seen, window = length, [*range(16), *range(first_recent, length)]
        expected = reference.rollout([0, *(text[at + 1] for at in window)], torch.tensor(features[window]))
        assert_guesses_match(drafter.begin([1])[1], expected[0])
        assert drafter.context.cached(4) == len(window)

    for length, first_recent in ((64, 16), (65, 49), (97, 49), (300, 284), (310, 284)):
        check(length, first_recent)
    for seen, length, first_recent in ((290, 295, 284), (200, 203, 200), (10, 30, 16)):
        drafter.truncate(1, seen)
        check(length, first_recent)


def test_a_rehearsal_skips_the_gap_and_leaves_no_trace(tiny, open_drafter):
    drafter, reference = open_drafter(), reference_for(tiny.random_folder, tiny.model)
    text = np.random.default_rng(0).integers(3, 259, 101).tolist()
    features = true_features(tiny.folder, text)[:-1]
    drafter.observe(0, text[1:], features)
    rehearsed = drafter.rehearse(0, 5)
    assert [token for _, token in rehearsed] == text[-5:]
    for last, (guesses, _) in enumerate(rehearsed, 94):
        window = [*range(32), *range(94, last + 1)]
        expected = reference.rollout([0, *(text[at + 1] for at in window)], torch.tensor(features[window]))
        assert_guesses_match(guesses, expected[0])
    assert_guesses_match(drafter.begin([0])[0], reference.rollout(text, torch.tensor(features))[0])


@pytest.mark.parametrize("stock_kernels", [False, True])
def test_a_drafter_with_broken_weights_harms_no_answer(tiny, plain, tmp_path, stock_kernels, graph):
    broken = edit_gguf(
        tiny.good, tmp_path / "nan.gguf", tensors={"output_norm.weight": np.full(64, np.nan, "f")}
    )
    with Engine(tiny.target, broken, threads=1, stock_kernels=stock_kernels, draft_graph=graph) as engine:
        assert greedy(engine).tokens == greedy(plain).tokens


class TestTheComparisonCatches:
    @pytest.mark.parametrize("taps", [[1, 4, 5], [2, 3, 5], [2, 4, 6]])
    def test_a_tap_off_by_one(self, tiny, tmp_path, taps):
        wrong = edit_gguf(tiny.random, tmp_path / "wrong.gguf", {"eagle3.target_layers": taps})
        assert min(draft_errors(tiny, tiny.random_folder, wrong)) > 3 * TOLERANCE

    def test_a_dropped_d2t(self, tiny, tmp_path):
        rows_as_tokens = {"d2t": np.arange(tiny_models.DRAFT_VOCABULARY)}
        wrong = edit_gguf(tiny.random, tmp_path / "wrong.gguf", tensors=rows_as_tokens)
        assert min(draft_errors(tiny, tiny.random_folder, wrong)) > 1

    def test_q_and_k_left_unpermuted(self, tiny, tmp_path, monkeypatch):
        monkeypatch.setattr(writer, "interleave_rotary_rows", lambda rows, _: rows)
        convert_drafter(tiny.random_folder, tiny.target, tmp_path / "wrong.gguf", "f32")
        assert min(draft_errors(tiny, tiny.random_folder, tmp_path / "wrong.gguf")) > 10 * TOLERANCE

    def test_the_other_norm_before_residual(self, tiny, tmp_path):
        assert read_gguf(tiny.random)[0]["eagle3.norm_before_residual"] is False
        wrong = edit_gguf(tiny.random, tmp_path / "wrong.gguf", {"eagle3.norm_before_residual": True})
        assert min(draft_errors(tiny, tiny.random_folder, wrong)) > 10 * TOLERANCE
