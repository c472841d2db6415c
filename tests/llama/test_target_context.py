"""A target's hidden states and logits equal those of transformers."""

import numpy as np
import pytest

from eagle3_convert import convert_target
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support import tiny_models
from tests.support.draft_trace import relative_error
from tests.support.eagle3_drafters import (
    LLAMA3,
    TOLERANCE,
)
from tests.support.generation import decode_all
from tests.support.prompts import PROMPT
from tests.support.transformers_pass import transformers_pass


@pytest.mark.parametrize("settings", [{}, {"qwen3": True}, {"rope_scaling": LLAMA3}])
def test_taps_and_logits_equal_those_of_transformers(tmp_path, settings):
    convert_target(tiny_models.target(**settings).save(tmp_path), tmp_path / "target.gguf", "f32")
    logits, states = transformers_pass(tmp_path, PROMPT)
    with LlamaModel(tmp_path / "target.gguf") as model:
        context = TargetContext(model, cells=64, outputs=64, taps=range(9))
        assert relative_error(decode_all(context, PROMPT), logits) < TOLERANCE
        taps = np.split(context.features(range(len(PROMPT))), 9, axis=1)
    for layer, tap in enumerate(taps):
        assert relative_error(tap, states[layer]) < TOLERANCE
        assert relative_error(tap, states[layer - 1]) > 5 * TOLERANCE
