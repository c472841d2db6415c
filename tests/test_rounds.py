"""The loop's parts on trees and on several sequences."""

from contextlib import ExitStack

import numpy as np
import pytest

from compare_plain import compare
from draft_trace import relative_error
from eagle3_convert import convert_target
from eagle3_gguf import Engine
from eagle3_gguf.decoding.loop import accept
from eagle3_gguf.decoding.planning.plan import Plan
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.tree import ROOT, Tree
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.decoder import load_pair, make_decoder
from eagle3_gguf.loading.sources import ModelSources
from support import PROMPT, decode_all, greedy_sequence, path_to, random_tree, watch_plans
from systems import needs_kernels


@pytest.fixture(scope="module", params=["ours", "stock"])
def model(tiny, request):
    with LlamaModel(tiny.target, stock_kernels=request.param == "stock") as model:
        yield model


@pytest.mark.parametrize("seed", range(50))
def test_trees_agree_with_their_paths(seed):
    random = np.random.default_rng(seed)
    tree = random_tree(random, 0, random.integers(1, 30))
    paths = [path_to(tree, node) for node in range(len(tree))]
    leaves = [node for node in range(len(tree)) if node not in tree.parents]
    assert tree.depths == [len(path) - 1 for path in paths]
    assert tree.leaves_below() == [
        [number for number, leaf in enumerate(leaves) if node in paths[leaf]] for node in range(len(tree))
    ]
    for node in range(1, len(tree)):
        assert tree.child(tree.parents[node], tree.tokens[node]) == node
        assert tree.child(node, tree.tokens[node]) is None
        assert tree.scores[node] <= tree.scores[tree.parents[node]]


@pytest.mark.parametrize("seed", range(50))
def test_the_best_part_of_a_tree_keeps_its_paths_and_starts_with_its_likeliest(seed):
    random = np.random.default_rng(seed)
    tree, leaves = random_tree(random, 0, random.integers(1, 30)), random.integers(1, 6)
    nodes = tree.best_first(leaves)[: random.integers(30)]
    part = tree.part(nodes)

    def paths(tree, nodes):
        return {tuple(tree.tokens[step] for step in path_to(tree, node)): tree.scores[node] for node in nodes}

    assert paths(part, range(1, len(part))) == paths(tree, nodes)
    assert len(part.leaves_below()[ROOT]) <= leaves
    assert sorted(tree.best_first(len(tree))) == list(range(1, len(tree)))
    for node in range(part.spine):
        children = [child for child in range(len(part)) if part.parents[child] == node]
        assert max(children, key=part.scores.__getitem__, default=None) == (
            node + 1 if node + 1 < part.spine else None
        )


SHAPES = {  # each draft's parent
    "a single node": [],
    "a chain": [0, 1, 2, 3, 4, 5],
    "square": [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3],
    "lopsided": [0, 0, 0, 3, 4, 5, 6, 7, 7],
}


def shaped_tree(random, root, shape):
    if shape not in SHAPES:
        return random_tree(random, root, random.integers(1, 12))
    tree = Tree([root])
    for parent, token in zip(SHAPES[shape], random.permutation(range(3, 259)).tolist(), strict=False):
        tree.add(parent, token, 0.5)
    return tree


@pytest.mark.parametrize("prefix", [12, 1500])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate([*SHAPES, *["random"] * 6])))
def test_a_tree_is_verified_as_its_paths_alone_and_rolls_back_to_any_of_them(model, seed, shape, prefix):
    random = np.random.default_rng(seed)
    sizes = {"cells": 1700, "batch_size": 1600, "outputs": 1600, "taps": [2, 5]}
    target, alone = Target(TargetContext(model, lanes=20, **sizes), slots=2), TargetContext(model, **sizes)
    sequence = greedy_sequence(model, random.integers(3, 259, prefix).tolist(), slot=1)
    decode_all(alone, sequence.tokens)
    for _ in range(6):
        tree, start = shaped_tree(random, sequence.tokens[-1], shape), len(sequence.tokens) - 1
        (verified,) = target.verify([Plan(sequence, sequence.unread, tree)])
        for node in random.permutation(len(tree)).tolist():
            path = path_to(tree, node)
            tokens = [tree.tokens[step] for step in path]
            alone.truncate(0, start)
            assert relative_error(verified.logits(node), decode_all(alone, tokens, start)[-1]) < 0.01
            assert (
                relative_error(verified.features(path)[-len(path) :], alone.features(range(len(path)))) < 0.01
            )
        verified.keep(path)
        sequence.tokens[start:], sequence.cached = [*tokens, 77], start + len(path)
        assert [target.context.cached(lane) for lane in range(20)] == [0] * 10 + [sequence.cached] * 10


@pytest.fixture(scope="module")
def covered(tiny, tmp_path_factory):
    """A target whose every weight our kernels multiply."""
    convert_target(tiny.folder, path := tmp_path_factory.mktemp("covered") / "target.gguf", "q8_0")
    return path


def rounding_against_plain(target, drafter, **options):
    with Engine(target, drafter, threads=1) as engine, Engine(target, no_draft=True, threads=1) as plain:
        return compare(engine, plain, PROMPT, max_tokens=700, **{"seed": 3} | options).rounding


@needs_kernels
@pytest.mark.parametrize("options", [{"temperature": 0, "repeat_penalty": 1.5}, {"temperature": 0.9}])
def test_on_our_kernels_trees_give_the_very_bits_of_plain_decoding(tiny, covered, monkeypatch, options):
    plans = watch_plans(monkeypatch)
    assert rounding_against_plain(covered, tiny.good, **options) == 0
    assert sum(plan.reading > 0 for plan in plans) > 20  # branches were taken


@needs_kernels
@pytest.mark.parametrize("fault", ["holes in the cache", "branches across chunks"])
def test_each_rule_behind_those_bits_is_needed(tiny, covered, monkeypatch, fault):
    if fault == "holes in the cache":
        monkeypatch.setattr(Target, "keepable", lambda self, path: len(path))
    else:
        monkeypatch.setattr("eagle3_gguf.loading.decoder.ATTENTION_CHUNK", 10**6)
    # An answer crosses only a few chunks, and need not take a branch there.
    assert any(rounding_against_plain(covered, tiny.good, temperature=0.9, seed=seed) for seed in range(8))


def test_acceptance_follows_the_branch_that_matches(model, plain):
    first, second, third = plain.generate(PROMPT, temperature=0, max_tokens=3).tokens
    tree = Tree(PROMPT[-1:])
    tree.add(tree.add(ROOT, 0, 0.9), second, 0.9)
    right = tree.add(ROOT, first, 0.1)
    tree.add(right, 0, 0.9)
    leaf = tree.add(right, second, 0.1)
    sequence = greedy_sequence(model, PROMPT)
    target = Target(TargetContext(model, cells=64, lanes=3, outputs=8), slots=1)
    assert accept(*target.verify([Plan(sequence, sequence.unread, tree)])) == [ROOT, right, leaf]
    assert sequence.tokens == [*PROMPT, first, second, third]


def test_sequences_share_passes_without_changing_each_other(tiny, drafting):
    prompts = [PROMPT, list(range(10, 160)), PROMPT[:1]]
    with ExitStack() as stack:
        pair = load_pair(ModelSources.locate(tiny.target, tiny.good, no_draft=False), 0, stack)
        decoder = make_decoder(pair, context_size=256, depth=4, threads=1, slots=3, batch_size=32)
        sequences = [greedy_sequence(pair.target, p, 30 + 5 * slot, slot) for slot, p in enumerate(prompts)]
        for _ in range(3):
            decoder.step(sequences)
        assert sequences[0].tally.rounds == 2  # it went on while the long prompt was being read
        assert 0 < sequences[1].cached < len(prompts[1]) - 1
        while unfinished := [sequence for sequence in sequences if sequence.finish_reason is None]:
            decoder.step(unfinished)
    for sequence, prompt in zip(sequences, prompts, strict=True):
        result = sequence.take_piece().result
        alone = drafting.generate(prompt, temperature=0, max_tokens=30 + 5 * sequence.slot)
        assert result.tokens == alone.tokens
        assert result.stats.acceptance_by_depth == alone.stats.acceptance_by_depth
