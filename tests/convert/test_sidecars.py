"""A repository's drafter is chosen as llama.cpp's -hf chooses it."""

import pytest

from eagle3_convert.readers.sidecars import best_sidecar


@pytest.mark.parametrize(
    ("model", "tag", "worse", "best"),
    [
        ("m-Q4_K_M.gguf", None, "mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf"),
        ("m-F16-00001-of-00002.gguf", None, "mtp-m-Q4_0.gguf", "mtp-m-BF16.gguf"),
        ("m-MXFP4.gguf", None, "mtp-m-Q8_0.gguf", "mtp-m.iq4_xs.gguf"),
        ("m-Q4_K_M.gguf", "Q4_K_M", "mtp-m-Q4_0.gguf", "mtp-m-q4_k_m.gguf"),
        ("Q4/m-Q4_0.gguf", "Q4_0", "mtp-m-Q4_0.gguf", "Q4/mtp-m-F32.gguf"),
        ("Q4/m-Q4_0.gguf", None, "Q8/mtp-m-Q4_0.gguf", "mtp-m-F32.gguf"),
        ("m-Q8_0.gguf", None, "mtp-m-Q8_0-00002-of-00002.gguf", "mtp-m-Q8_0-00001-of-00002.gguf"),
        ("m-Q8_0.gguf", None, "drafts/mtp-m-Q8_0.gguf", None),
        ("m-Q8_0.gguf", None, "m-MTP-Q8_0.gguf", None),
        ("m-Q8_0.gguf", None, "mtp-m-Q8_0.json", None),
    ],
)
def test_the_nearest_folder_wins_then_the_tag_then_the_bits(model, tag, worse, best):
    files = [model, "eagle3-m-Q8_0.gguf", worse, *filter(None, [best])]
    assert best_sidecar(files, model, "mtp-", tag) == best_sidecar(files[::-1], model, "mtp-", tag) == best
