"""Loads models on our kernels, and measures how much of their weights the kernels took."""

import logging
import re

from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.generation import decode_all

TOKENS = list(range(5, 75))


def load_and_measure(path, caplog, **options):
    """Returns the loaded model, and how many megabytes of it lie in our kernels' buffer."""
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "eagle3_gguf"):
        loaded = LlamaModel(path, 0, **options)
    return loaded, packed_megabytes(caplog.text)


def packed_megabytes(log):
    return sum(map(float, re.findall(r"EAGLE3 model buffer size = +([\d.]+) MiB", log)))


def logits_of(loaded, tokens=TOKENS, threads=1):
    with TargetContext(loaded, cells=len(tokens), outputs=len(tokens), threads=threads) as context:
        return decode_all(context, tokens)
