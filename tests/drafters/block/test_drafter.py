"""Block drafters from our converter draft in llama.cpp as the independent references do."""

import numpy as np
import pytest

from eagle3_gguf.models.quantize import quantize
from tests.support import tiny_blocks
from tests.support.block_drafters import BUILDERS, converted, drive, errors, opened, reference_of
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.miswirings import MISWIRINGS, miswirings_of

# Of logits and of scores. llama.cpp caches halves, and rounds the inputs of MXFP4 experts to 8 bits.
TOLERANCES = {"v4": (0.1, 0.01), "v4.1": (0.1, 0.01)}
USUAL_TOLERANCES = (0.02, 0.002)
# llama.cpp has one causal flag for all layers, so the sliding drafter here states that it has none.
_NOT_EXPRESSIBLE = "sliding layers not causal"


@pytest.fixture(scope="module")
def rounds(tiny, block_files):
    driven = {}
    for kind, (_, path) in block_files.items():
        with opened(tiny.target, path) as drafter:
            driven[kind] = drive(drafter)
    return driven


def matches(kind, reference, rounds):
    logits, scores = TOLERANCES.get(kind, USUAL_TOLERANCES)
    return bool((errors(reference, rounds).max(axis=0) < (logits, scores, logits)).all())


@pytest.mark.parametrize("stock_kernels", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_logits_tokens_and_confidences_match_past_the_window(tiny, block_files, kind, stock_kernels):
    folder, path = block_files[kind]
    reference = reference_of(folder, tiny.model)
    with opened(tiny.target, path, stock_kernels=stock_kernels) as drafter:
        facts, rounds = drafter.context.facts, drive(drafter, seed=1)
    assert (facts.taps, facts.most_drafts) == (reference.taps, reference.most_drafts)
    assert len(rounds[0].features) < 8 < len(rounds[-1].features) / 4
    assert matches(kind, reference, rounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fault"),
    [(kind, fault) for kind in BUILDERS for fault in miswirings_of(kind) if fault != _NOT_EXPRESSIBLE],
)
def test_the_comparison_catches_each_miswired_part(tiny, block_files, rounds, monkeypatch, kind, fault):
    reference, some = reference_of(block_files[kind][0], tiny.model), rounds[kind][3:7]
    assert matches(kind, reference, some)
    MISWIRINGS[fault].apply(monkeypatch, reference)
    assert not matches(kind, reference, some)


def test_left_to_itself_llama_cpp_slides_v4s_window_by_row(tiny, block_files, monkeypatch):
    monkeypatch.setattr("eagle3_convert.block.facts.BlockFacts.window_on_host", 0)
    folder, path = block_files["v4"]
    reference = reference_of(folder, tiny.model)
    with opened(tiny.target, path) as drafter:
        fitting, overflowing = drive(drafter, gains=(8 - drafter.depth, 1))
    assert matches("v4", reference, [fitting])
    assert not matches("v4", reference, [overflowing])


VARIANTS = {
    "no confidence head": {"confidence": False},
    "tables of its own": {
        "own_tables": True,
        "architectures": ["DFlashDraftModel"],
        "sample_from_anchor": True,
    },
    "causal, sliding layers": {
        "speculators": True,
        "window": 64,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention"] * 2,
    },
    "one tap": {"taps": (3,)},
    "the longest block": {"block_size": 16, "num_hidden_layers": 11},
    "YaRN": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match(tiny, tmp_path, variant):
    folder, path = converted(tiny_blocks.dspark(tiny.model, **VARIANTS[variant]), tiny.target, tmp_path)
    with opened(tiny.target, path) as drafter:
        assert matches("dspark", reference_of(folder, tiny.model), drive(drafter))


def test_a_file_from_llama_cpps_quantiser_runs(tiny, tmp_path):
    folder, path = converted(tiny_blocks.dspark(tiny.model), tiny.target, tmp_path, "bf16")
    quantize(path, tmp_path / "quantised.gguf", "Q6_K")
    with opened(tiny.target, tmp_path / "quantised.gguf") as drafter:
        assert errors(reference_of(folder, tiny.model), drive(drafter))[:, 1].max() < 0.05


def test_a_drafter_for_a_target_with_mrope_matches(tiny, tmp_path):
    target = edit_gguf(tiny.target, tmp_path / "t.gguf", {"llama.rope.dimension_sections": [11, 11, 10, 0]})
    folder, path = converted(tiny_blocks.dflash(tiny.model), target, tmp_path)
    assert read_gguf(path)[0]["dflash.rope.dimension_sections"] == [32, 0, 0, 0]
    with opened(tiny.target, path) as drafter:
        assert matches("dflash", reference_of(folder, tiny.model), drive(drafter))


@pytest.mark.parametrize("kind", ["dflash", "dspark", "v4.1"])
def test_a_shorter_block_matches_and_leaves_no_trace(tiny, block_files, kind):
    folder, path = block_files[kind]
    with opened(tiny.target, path, drafts=2) as drafter:
        rounds = drive(drafter, gains=(5, 300, 2))
        assert [drafter.context.cached(lane) for lane in (0, 1)] == [0, 307]
    assert len(rounds[0].tokens) == 2
    # Past its own window of 256, only a model that has a narrower one is left as it was.
    assert matches(kind, reference_of(folder, tiny.model), rounds if kind == "v4.1" else rounds[:1])


@pytest.mark.parametrize("kind", ["sliding", "speculators", "v4.1"])
def test_slots_that_share_passes_are_copied_and_cut_back_draft_as_alone(tiny, block_files, kind):
    random, count = np.random.default_rng(3), 20  # more blocks than one pass holds
    texts = [random.integers(3, 259, 12 + slot).tolist() for slot in range(count)]
    features = [random.normal(size=(len(text), 192)).astype(np.float32) for text in texts]
    with opened(tiny.target, block_files[kind][1], slots=count + 1) as drafter:

        def alone(slot, length):
            drafter.truncate(count, 0)
            drafter.observe(count, texts[slot][:length], features[slot][:length])
            return drafter.propose({count: 3})[count]

        for slot in range(count):
            drafter.observe(slot, texts[slot], features[slot])
        together = drafter.propose(dict.fromkeys(range(count), 3))
        drafter.copy(9, 0)
        drafter.truncate(0, 15)
        drafter.observe(0, texts[9][15:17], features[9][15:17])
        pairs = [(drafter.propose({0: 3})[0], alone(9, 17))]
        pairs += [(together[slot], alone(slot, None)) for slot in range(count)]
    assert sum(ours.tokens == expected.tokens for ours, expected in pairs[1:]) >= count - 1  # a near tie
    assert pairs[0][0].tokens == pairs[0][1].tokens
    assert [ours.scores[1] for ours, _ in pairs] == pytest.approx(
        [each.scores[1] for _, each in pairs], abs=0.01
    )


def test_a_rehearsal_guesses_what_a_draft_would_have(tiny, block_files):
    random = np.random.default_rng(4)
    text, features = random.integers(3, 259, 30).tolist(), random.normal(size=(30, 192)).astype(np.float32)
    with opened(tiny.target, block_files["dspark"][1], drafts=1) as drafter:
        drafter.observe(0, text, features)
        rehearsed, expected = drafter.rehearse(0, 6), []
        for start, end in ((0, 24), (24, 26), (26, 28)):
            drafter.observe(1, text[start:end], features[start:end])
            expected.append((drafter.begin([1])[1][0][0], text[end]))
    assert [(guesses[0][0], token) for guesses, token in rehearsed] == expected


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("lfm2", lambda reference: setattr(reference, "_rotates_halves", True)),
        ("nemotron", lambda reference: reference._weights.pop("layers.1.self_attn.attention_sink_bias")),
    ],
)
def test_rope_in_adjacent_pairs_and_attention_sinks_match(tiny, variant_files, kind, fault):
    folder, path = variant_files[kind]
    reference = reference_of(folder, tiny.model)
    with opened(tiny.target, path) as drafter:
        rounds = drive(drafter)
    assert matches(kind, reference, rounds)
    fault(reference)
    assert not matches(kind, reference, rounds)
