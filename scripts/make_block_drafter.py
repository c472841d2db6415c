"""Fits a small DSpark drafter for a few minutes, so that block drafting can be timed on a real target.

python scripts/make_block_drafter.py TARGET.gguf SHARDS OUT.gguf

SHARDS is the --data folder of `eagle3-gguf train` for that target. The result is too weak to publish.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from eagle3_convert import convert_drafter
from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.training.corpus import Corpus
from eagle3_gguf.training.shards import open_shards

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import tiny_blocks
from tests.support.fit_block import fit
from tests.support.tiny_models import Checkpoint

_ANSWER_TOKENS = 120_000  # all of which are held in memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("target", "shards", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    given = parser.parse_args()

    target, shards = GgufRows(given.target), open_shards(given.shards)
    facts, corpus = TargetFacts.from_header(target.header), Corpus(shards)
    records = [each.record for each in next(corpus.batches(min(_ANSWER_TOKENS, corpus.answer_tokens), 0))]
    # A few channels of a real model dwarf the others.
    sizes = (
        torch.cat([torch.from_numpy(each.features()[1:]) for each in records[:50]]).square().mean(0).sqrt()
    )
    samples = [(each.tokens.tolist(), torch.from_numpy(each.features()) / sizes) for each in records]

    shape = {"hidden_size": facts.width, "vocab_size": len(facts.tokens), "num_hidden_layers": facts.layers}
    settings = {"num_hidden_layers": 1, "intermediate_size": facts.width, "block_size": 4, "markov_rank": 64}
    untrained = tiny_blocks.dspark(Checkpoint(shape, {}), taps=shards[0].origin.taps, **settings)  # type: ignore[arg-type]
    embedding, head = (torch.from_numpy(target.read(name)) for name in (EMBEDDING, target.head))
    checkpoint = fit(untrained, embedding, head, samples, given.steps, anchors=48)
    checkpoint.tensors["fc.weight"] = checkpoint.tensors["fc.weight"] / sizes
    with tempfile.TemporaryDirectory() as folder:
        convert_drafter(checkpoint.save(Path(folder, "dspark")), given.target, given.output)


if __name__ == "__main__":
    main()
