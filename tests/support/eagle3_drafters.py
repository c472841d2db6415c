"""Converts tiny EAGLE-3 drafters, and compares their drafts with the float32 reference."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from eagle3_convert import convert_drafter
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, open_pair
from eagle3_gguf.reference.eagle3 import Eagle3Reference
from tests.support.decoders import build_drafter
from tests.support.draft_trace import DEPTH, errors_by_depth, relative_error, trace_drafts
from tests.support.prompts import PROMPT
from tests.support.tiny_models import Checkpoint
from tests.support.transformers_pass import transformers_pass

TAPS = (2, 4, 5)
TOLERANCE = 0.02  # the KV cache is in F16
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def reference_for(folder, model):
    embedding = model.tensors["model.embed_tokens.weight"]
    head = model.tensors.get("lm_head.weight", embedding)
    return Eagle3Reference(folder, target_embedding=torch.tensor(embedding), target_head=torch.tensor(head))


def true_features(folder, tokens, taps=TAPS):
    """Returns the hidden states at the taps, as transformers computes them."""
    _, states = transformers_pass(folder, tokens)
    return np.concatenate([states[tap] for tap in taps], axis=1)


def draft_errors(tiny, folder, converted, taps=TAPS, prompt=PROMPT, **options):
    """Returns the worst error at each depth of a GGUF's drafts, against the reference for its checkpoint."""
    trace = trace_drafts(tiny.target, converted, prompt, **options)
    assert len(trace.drafts) >= 6
    errors = errors_by_depth(
        trace, reference_for(folder, tiny.model), true_features(tiny.folder, trace.tokens, taps)
    )
    assert len(errors) == DEPTH
    return errors


def worst_node_of_trees(
    target: Path, model: Checkpoint, folder: Path, path: Path, layout: DeviceLayout
) -> float:
    """Returns the worst error at any node of some random trees, which two slots draft in the same passes.

    It covers the logits, and the probabilities of the guesses. The hidden states are random.
    """
    random, reference, worst = np.random.default_rng(0), reference_for(folder, model), 0.0
    with ExitStack() as stack:
        pair = open_pair(ModelFiles(target, path), layout, stack)
        sizes = {"slots": 2, "positions": 128, "drafts": DEPTH, "window": 128, "threads": 1, "width": 3}
        drafter = build_drafter(pair.drafter, TargetContext(pair.target, cells=8), **sizes)
        texts, seen = random.integers(3, 259, (2, 100)).tolist(), 0
        features = random.normal(size=(2, 100, drafter.context.feature_width)).astype(np.float32)
        for length in (3, 4, 95, 98):  # Each tree must leave no trace on the next.
            for slot, text in enumerate(texts):
                drafter.observe(slot, text[seen + 1 : length + 1], features[slot, seen:length])
            seen, paths = length, {0: [[]], 1: [[]]}
            guesses = {slot: [first] for slot, first in drafter.begin(paths).items()}
            for _ in range(DEPTH):
                steps = {}
                for slot, text in enumerate(texts):
                    nodes = zip(paths[slot], guesses[slot], drafter._slots[slot].frontier, strict=True)
                    for drafts, its_guesses, (row, _) in nodes:
                        known = torch.tensor(features[slot, :length])
                        expected = reference.rollout(text[: length + 1], known, drafts)[-1]
                        tokens, probabilities = map(list, zip(*its_guesses, strict=True))
                        shares = expected.softmax(-1)
                        worst = max(
                            worst,
                            relative_error(drafter.context.logits(row), expected.numpy()),
                            np.abs(shares[tokens].numpy() - probabilities).max(),
                            np.abs(shares.topk(len(tokens)).values.numpy() - probabilities).max(),
                        )
                    parents = random.integers(len(paths[slot]), size=random.integers(1, 4)).tolist()
                    steps[slot] = [(parent, int(random.integers(3, 259))) for parent in parents]
                    paths[slot] = [[*paths[slot][parent], token] for parent, token in steps[slot]]
                guesses = drafter.deepen(steps)
    return float(worst)


def converted(checkpoint, tiny, tmp_path, outtype="f32"):
    """Saves and converts a checkpoint, and returns its folder and its GGUF."""
    convert_drafter(checkpoint.save(tmp_path / "drafter"), tiny.target, tmp_path / "drafter.gguf", outtype)
    return tmp_path / "drafter", tmp_path / "drafter.gguf"


def assert_guesses_match(guesses, logits):
    expected = logits.softmax(-1)
    tokens, probabilities = zip(*guesses, strict=True)
    np.testing.assert_allclose(probabilities, expected[list(tokens)], rtol=0.03)
    np.testing.assert_allclose(probabilities, expected.topk(len(guesses)).values, rtol=0.03)
    assert len(guesses) >= min(8, (expected > 0.021).sum())
