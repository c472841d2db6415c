"""A failed quantisation gives llama.cpp's reason."""

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.models.quantize import quantize
from tests.support.gguf_files import edit_gguf


def test_a_failed_quantisation_gives_llama_cpps_reason(tiny, tmp_path):
    newer = edit_gguf(tiny.target, tmp_path / "newer.gguf", architecture="llama9")
    with pytest.raises(Eagle3Error, match="llama9"):
        quantize(newer, tmp_path / "out.gguf", "Q4_K_M")
