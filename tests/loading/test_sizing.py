"""The context is as long as was asked, or of a modest default length."""

import pytest

from eagle3_gguf import Engine
from tests.support.gguf_files import edit_gguf


@pytest.mark.parametrize(("asked", "expected"), [(None, 8192), (0, 10_240), (300, 300), (12_288, 12_288)])
def test_the_context_is_modest_unless_asked_and_warns_past_the_trained_length(
    tiny, tmp_path, caplog, asked, expected
):
    target = edit_gguf(tiny.target, tmp_path / "long.gguf", {"llama.context_length": 10_240})
    with Engine(target, ctx_size=asked, no_draft=True, threads=1) as engine:
        assert engine.ctx_size == expected
    assert ("trained on 10240 tokens" in caplog.text) == (expected > 10_240)
