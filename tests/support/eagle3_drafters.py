"""Converts tiny EAGLE-3 drafters, and compares their drafts with the float32 reference."""

import numpy as np
import torch

from eagle3_convert import convert_drafter
from eagle3_gguf.reference.eagle3 import Eagle3Reference
from tests.support.draft_trace import DEPTH, errors_by_depth, trace_drafts
from tests.support.prompts import PROMPT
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
