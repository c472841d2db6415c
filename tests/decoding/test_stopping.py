"""Streamed text ends at a stop string, however its bytes are cut into tokens."""

import random

import pytest

from eagle3_gguf.decoding.stopping import StoppingText

ALPHABET = "ab é日🦙\n"


def cut_up(data, generator):
    cuts = sorted(generator.choices(range(len(data) + 1), k=len(data) // 2))
    return [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def streamed(pieces, stops):
    text, shown = StoppingText(stops), []
    for number, piece in enumerate(pieces, 1):
        shown.append(text.feed(piece, last=number == len(pieces)))
        if text.stopped:
            break
    return shown, text.stopped


@pytest.mark.parametrize("seed", range(10))
def test_streaming_equals_searching_the_whole_text_after_each_token(seed):
    generator = random.Random(seed)
    for _ in range(200):
        text = "".join(generator.choices(ALPHABET, k=generator.randint(0, 30)))
        stops = ["".join(generator.choices(ALPHABET, k=generator.randint(1, 3))) for _ in range(seed % 4)]
        pieces = cut_up(text.encode(), generator)
        expected = text, False
        for count in range(1, len(pieces) + 1):
            so_far = b"".join(pieces[:count]).decode(errors="ignore")
            if found := [so_far.index(stop) for stop in stops if stop in so_far]:
                expected = so_far[: min(found)], True
                break
        shown, stopped = streamed(pieces, stops)
        assert ("".join(shown), stopped) == expected


@pytest.mark.parametrize("seed", range(10))
def test_any_bytes_stream_as_they_decode(seed):
    generator = random.Random(seed)
    data = generator.randbytes(200)
    assert "".join(streamed(cut_up(data, generator), [])[0]) == data.decode(errors="replace")


def test_text_is_held_no_longer_than_it_must_be():
    assert streamed([b"x EN", b"T E", b"\xc3", b"\xa9 E"], "END") == (["x ", "ENT ", "", "Eé E"], False)
