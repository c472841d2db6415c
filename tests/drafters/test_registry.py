"""A new kind of drafter needs only an entry in the table, even if llama.cpp cannot load its file."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGUFWriter

from eagle3_gguf import Engine
from eagle3_gguf.drafters import registry
from eagle3_gguf.drafters.kind import DrafterKind
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes
from tests.support.generation import greedy

PROMPT = "Hello there"


class BigramModel:
    """A `DraftModel` whose only tensor gives the token that follows each token."""

    has_head, trained_context, devices, device = False, 4096, (), "NumPy"

    def __init__(self, path, gpu_layers, *, header, placement, stock_kernels, dry):
        self.path, self.header, self.placement, self.footprint = path, header, placement, Counter()
        tensor = header.tensors["following"]
        self.following = np.fromfile(path, "<i4", tensor.shape[0], offset=tensor.offset)

    def close(self):
        self.following = None


class BigramContext:
    """A `DraftContext` that remembers nothing but its last batch, so it has no KV cache to edit."""

    state_width, can_share, footprint = 0, True, Counter()

    def __init__(self, model, *, lanes, batch_size, cells, threads):
        self.model, self.lanes, self.batch_size = model, lanes, batch_size

    def encode(self, features):
        return features

    def decode(self, batch, states):
        self.tokens = batch.tokens

    def likeliest(self, row):
        return [(int(self.model.following[self.tokens[row]]), 0.9)]

    def states(self, rows):
        return np.empty((len(rows), 0), np.float32)

    def can_return_to(self, lane, length):
        return True

    hold = truncate = forget_before = share = lambda *_: None


BIGRAM = DrafterKind(
    recognises=lambda header, _: header.architecture == "bigram",
    check=lambda *_: None,
    taps=lambda _: [],
    make=lambda model, _, sizes: WholeTextDrafter(
        BigramContext(model, **context_sizes(sizes)), width=sizes.width, window=sizes.window
    ),
    spec_type=lambda _: "bigram",
    load=BigramModel,
)


@pytest.mark.parametrize("options", [{"chain": 3}, {"no_lookup": True}], ids=["chains", "trees"])
def test_a_drafter_that_llama_cpp_does_not_load_drafts(tiny, plain, tmp_path, monkeypatch, options):
    expected = greedy(plain, PROMPT, max_tokens=24).tokens
    following = np.zeros(plain.prompter.model.vocabulary_size, np.int32)
    for token, after in pairwise(expected):
        following[token] = after
    writer = GGUFWriter(path := tmp_path / "bigram.gguf", "bigram")
    writer.add_tensor("following", following)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    monkeypatch.setattr(registry, "KINDS", (BIGRAM, *registry.KINDS))
    with Engine(tiny.target, path, threads=1, **options) as engine:
        result = greedy(engine, PROMPT, max_tokens=24)
    assert (result.tokens, engine.draft_type) == (expected, "bigram")
    assert result.stats.draft_n_accepted > 5
