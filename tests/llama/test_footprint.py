"""A line that is missing from llama.cpp's log is an error, never a guess at where the memory goes."""

import re

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.process import llama_log


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("assigned to device", "devices of the model's layers"),
        (r"layer +\d+: dev =", "size of the KV cache"),
        ("(?<!buffer) size = ", "size of the KV cache"),
        ("compute buffer size", "size of the compute buffers"),
    ],
)
def test_a_missing_line_is_named(tiny, monkeypatch, lost, named):
    decode = llama_log.lossy_text
    monkeypatch.setattr(
        llama_log, "lossy_text", lambda line: "" if re.search(lost, decode(line)) else decode(line)
    )
    with pytest.raises(Eagle3Error, match=f"did not log the {named}.*pip install"):
        Engine(tiny.target, threads=1)
