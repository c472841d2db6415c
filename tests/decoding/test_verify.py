"""A tree is verified as its paths would be alone, and rolls back to the accepted one."""

import numpy as np
import pytest

from eagle3_convert import convert_target
from eagle3_gguf import Engine
from eagle3_gguf.decoding.loop import accept
from eagle3_gguf.decoding.planning.plan import Plan
from eagle3_gguf.decoding.verify import Target, Verified
from eagle3_gguf.drafters.tree import ROOT, Tree
from eagle3_gguf.kernels.cell_map import CellMap
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from scripts.compare_plain import compare
from tests.support.draft_trace import relative_error
from tests.support.generation import decode_all, greedy_sequence, watch_plans
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels
from tests.support.trees import path_to, random_tree


@pytest.fixture(scope="module", params=["ours", "stock"])
def model(tiny, request):
    with LlamaModel(tiny.target, stock_kernels=request.param == "stock") as model:
        yield model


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
        (verified,) = target.verify([Plan(sequence, sequence.uncomputed, tree)])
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
    plans, paths, keep = watch_plans(monkeypatch), [], Verified.keep
    monkeypatch.setattr(Verified, "keep", lambda self, path: paths.append(path) or keep(self, path))
    assert rounding_against_plain(covered, tiny.good, **options) == 0
    assert sum(path[-1] >= len(path) for path in paths) > 20  # Side branches were accepted.
    assert sum(plan.reading > 0 for plan in plans) == 2  # Nothing but the two prompts was prefilled.


@needs_kernels
@pytest.mark.parametrize("fault", ["no map of the cells", "branches across chunks"])
def test_each_rule_behind_those_bits_is_needed(tiny, covered, monkeypatch, fault):
    if fault == "no map of the cells":
        monkeypatch.setattr(CellMap, "for_pass", lambda *_: None)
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
    assert accept(*target.verify([Plan(sequence, sequence.uncomputed, tree)])) == [ROOT, right, leaf]
    assert sequence.tokens == [*PROMPT, first, second, third]
