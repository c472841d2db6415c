"""DFlash2 and LiLiCorr draft trees from their lattices, for many slots at once."""

import numpy as np
import pytest

from eagle3_gguf import Engine
from tests.support import block_variants
from tests.support.block_drafters import converted, opened
from tests.support.generation import greedy, watch_plans

KINDS = ["dflash2", "lilicorr"]
FEATURES = np.random.default_rng(0).normal(size=(40, 192)).astype(np.float32)
TEXT = list(range(10, 50))


@pytest.mark.parametrize("kind", KINDS)
def test_each_node_of_a_tree_gets_the_guesses_for_its_own_token(tiny, variant_files, kind):
    with opened(tiny.target, variant_files[kind][1], width=5) as drafter:
        drafter.observe(0, TEXT, FEATURES)
        drafter.begin([0])
        ((tokens, scores),) = drafter.context.lattices([(0, len(TEXT), TEXT[-1])], drafter.depth)
        outsider = min(set(range(5)) - set(tokens[0]))
        *guesses, unexpected = drafter.deepen({0: [(0, token) for token in (*tokens[0], outsider)]})[0]
    shares = np.exp(scores[1]) / np.exp(scores[1]).sum(axis=1, keepdims=True)
    assert [each[0][0] for each in guesses] == tokens[1][shares.argmax(axis=1)].tolist()
    assert [each[0][1] for each in guesses] == pytest.approx(shares.max(axis=1), abs=1e-5)
    assert np.ptp(shares.max(axis=1)) > 0.01
    assert unexpected[0][0] in tokens[1]
    assert unexpected[0][1] <= 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_slots_that_share_passes_or_are_copied_draft_as_alone(tiny, variant_files, kind):
    count = 20  # more blocks than one pass holds
    with opened(tiny.target, variant_files[kind][1], slots=count + 1) as drafter:
        for slot in range(count):
            drafter.observe(slot, TEXT[: 12 + slot], FEATURES[: 12 + slot])
        together = drafter.propose(dict.fromkeys(range(count), 3))
        drafter.copy(9, count)
        copied, alone = drafter.propose({count: 3})[count], []
        for slot in range(count):
            drafter.truncate(count, 0)
            drafter.observe(count, TEXT[: 12 + slot], FEATURES[: 12 + slot])
            alone.append(drafter.propose({count: 3})[count])
    assert copied.scores == pytest.approx(alone[9].scores, abs=0.005)
    assert sum(together[slot].tokens == alone[slot].tokens for slot in range(count)) >= count - 2  # near ties


@pytest.mark.parametrize("kind", KINDS)
def test_a_rehearsal_guesses_what_a_draft_would_have(tiny, variant_files, kind):
    with opened(tiny.target, variant_files[kind][1], drafts=1) as drafter:
        drafter.observe(0, TEXT, FEATURES)
        rehearsed, expected = drafter.rehearse(0, 6), []
        for start, end in ((0, 34), (34, 36), (36, 38)):
            drafter.observe(1, TEXT[start:end], FEATURES[start:end])
            expected.append((drafter.begin([1])[1][0][0], TEXT[end]))
    assert [(guesses[0][0], token) for guesses, token in rehearsed] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_planned_trees_from_a_quantised_checkpoint_leave_the_text_as_it_is(tiny, variant_files, plain, kind):
    with Engine(tiny.target, variant_files[kind][0], threads=1, parallel=2) as engine:
        result = greedy(engine)
    assert result.stats.draft_n
    assert result.tokens == greedy(plain).tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_drafts_as_the_cpu_does(tiny, variant_files, workers, worker_names, monkeypatch, kind):
    chains = []
    for flags in ({"device": "none"}, {"rpc": workers, "device": worker_names[0]}):
        plans = watch_plans(monkeypatch)
        with Engine(tiny.target, variant_files[kind][1], threads=1, chain=3, **flags) as engine:
            greedy(engine, max_tokens=24)
        chains.append([plan.tree.tokens for plan in plans])
    assert sum(each in chains[1] for each in chains[0]) >= len(chains[0]) - 2 > 15


@pytest.mark.parametrize("options", [{"kernel": 0}, {"hidden": 64}], ids=str)
def test_lilicorr_runs_without_convolutions_or_at_the_drafters_width(tiny, tmp_path, options):
    _, path = converted(block_variants.lilicorr(tiny.model, **options), tiny.target, tmp_path)
    with opened(tiny.target, path) as drafter:
        drafter.observe(0, TEXT, FEATURES)
        chain = drafter.propose({0: 4})[0]
    assert all(0.25**depth <= score <= 1 for depth, score in enumerate(chain.scores))  # It has 4 candidates.
    assert len(chain) == 5
