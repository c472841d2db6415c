"""A damaged GGUF header is parsed or refused, and does nothing worse."""

import random

import pytest

from eagle3_convert import Eagle3Error
from eagle3_convert.readers.gguf_header import parse_header, read_header


def test_a_gguf_cut_anywhere_is_refused(tiny, tmp_path):
    data = tiny.random.read_bytes()
    generator = random.Random(0)
    for size in [0, 3, 4, 23, len(data) - 1, *generator.sample(range(8000), 60)]:
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(Eagle3Error, match="cut short" if size >= 4 else "not a GGUF"):
            read_header(tmp_path / "cut")


def test_a_mutated_gguf_header_parses_or_is_refused(tiny):
    header = tiny.random.read_bytes()[: read_header(tiny.random).tensors["d2t"].offset]
    generator, refusals = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(header)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            parse_header(bytes(data), "mutant")
        except Eagle3Error:
            refusals += 1
    assert 100 < refusals < 1400
