"""The loop's parts on trees and on several sequences."""

from contextlib import ExitStack

import numpy as np
import pytest

from draft_trace import relative_error
from eagle3_gguf.decoding.loop import accept
from eagle3_gguf.decoding.planner import Plan
from eagle3_gguf.decoding.sequence import Sequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.decoding.tree import ROOT, Tree
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.model import Model
from eagle3_gguf.loading import load_pair, make_decoder
from eagle3_gguf.models import Models
from eagle3_gguf.settings import Sampling
from support import PROMPT, decode_all


def random_tree(random, root, size):
    tree = Tree([root])
    for token in random.choice(np.arange(3, 259), size - 1, replace=False):
        tree.add(int(random.integers(len(tree))), int(token), random.uniform())
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= ROOT else []


def greedy_sequence(model, prompt, answer_length=500, slot=0):
    return Sequence(model, prompt, Sampling(temperature=0), StoppingText(), len(prompt) + answer_length, slot)


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny.target) as model:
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


@pytest.mark.parametrize("seed", range(8))
def test_a_tree_is_verified_as_its_paths_alone_and_rolls_back_to_any_of_them(model, seed):
    random = np.random.default_rng(seed)
    target = Target(TargetContext(model, cells=256, lanes=16, outputs=16, taps=[2, 5]), slots=2)
    alone = TargetContext(model, cells=256, outputs=256, taps=[2, 5])
    sequence = greedy_sequence(model, PROMPT, slot=1)
    for _ in range(6):
        tree = random_tree(random, sequence.tokens[-1], random.integers(1, 10))
        (verified,) = target.verify([Plan(sequence, sequence.unread, tree)])
        for node in random.permutation(len(tree)).tolist():
            path = path_to(tree, node)
            tokens = sequence.tokens[:-1] + [tree.tokens[step] for step in path]
            alone.truncate(0, 0)
            assert relative_error(verified.logits(node), decode_all(alone, tokens)[-1]) < 0.01
            assert (
                relative_error(verified.features(path), alone.features(range(sequence.cached, len(tokens))))
                < 0.01
            )
        verified.keep(path)
        sequence.tokens, sequence.cached = [*tokens, 77], len(tokens)
        assert [target.context.cached(lane) for lane in range(16)] == [0] * 8 + [len(tokens)] * 8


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
        pair = load_pair(Models.locate(tiny.target, tiny.good, no_draft=False), 0, stack)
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
