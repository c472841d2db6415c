"""Trains and packs a bundled drafter. It resumes if interrupted, as `eagle3-gguf train` does.

python scripts/train_bundled.py 135M --prompts train-prompts.jsonl

The larger models' drafters start from the 135M model's, so train that one first, on the same prompts.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import torch

from eagle3_convert import convert_drafter
from eagle3_convert.gguf_rows import EMBEDDING, GgufRows
from eagle3_convert.packing import pack
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf.known import KNOWN
from eagle3_gguf.models import Models, cache_folder
from eagle3_gguf.prompt_files import MAX_TRAINING_BYTES, read_prompts
from eagle3_gguf.training import export
from eagle3_gguf.training.corpus import Corpus, Rows
from eagle3_gguf.training.existing import ExistingDrafter
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.prewiring import measure_features, regress
from eagle3_gguf.training.recipe import Hardware, Recipe, choose_taps
from eagle3_gguf.training.run import train
from eagle3_gguf.training.samples import Sample
from eagle3_gguf.training.shards import Shard, open_shards
from eagle3_gguf.training.tables import Tables, TargetTable

# For two cores of a Zen 3. The layer keeps 8 bits, since the head is most of what a draft reads.
RECIPES = {
    "135M": Recipe(collect_minutes=21, fit_minutes=16, outtype="q8_0"),
    "360M": Recipe(collect_minutes=20, fit_minutes=8, outtype="q8_0"),
    "1.7B": Recipe(collect_minutes=90, fit_minutes=12, outtype="q8_0"),
}
SMALLEST = "135M"
_PAIRED_ROWS = 40_000


class Job:
    def __init__(self, size: str) -> None:
        self.model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        self.target_file = Models.locate(self.model, None, no_draft=True).target_file()
        self.target = GgufRows(self.target_file)
        self.folder = cache_folder() / "training" / f"bundled-{size}"
        self.data, self.output = self.folder / "data", self.folder / "drafter"

    @property
    def drafter_file(self) -> Path | None:
        return next(self.output.glob("*.gguf"), None)


def _paired_features(old: list[Shard], new: list[Shard], opening: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two models' taps for the same text: the prompts that both were asked."""
    places = {key: (shard, at) for shard in old for at, key in enumerate(shard.keys.tolist())}
    pairs: list[list[Sample]] = []
    for shard in new:
        for at, key in enumerate(shard.keys.tolist()):
            if key in places and sum(len(pair[0].record) for pair in pairs) < _PAIRED_ROWS:
                both = (places[key][0].read(places[key][1]), shard.read(at))
                pairs.append(
                    [replace(each, record=each.record[opening - 3 : each.prompt_length + 1]) for each in both]
                )
    first, second = (Rows.of(samples, torch.device("cpu")).features for samples in zip(*pairs, strict=True))
    return first, second


@torch.no_grad()
def lift(source: Job, job: Job, output: Path) -> None:
    """Rewires one model's drafter for another with the same tokenizer, by least squares.

    The small model's answers cost a fraction to collect, and most of what they teach is about the language.
    """
    if source.drafter_file is None:
        raise SystemExit(f"Train the {SMALLEST} model's drafter first.")
    old = ExistingDrafter(source.drafter_file, source.target)
    old_network, old_tables = old.network(), old.tables()
    facts, corpus = TargetFacts.from_header(job.target.header), Corpus(shards := open_shards(job.data))
    taps = choose_taps(facts.layers)

    network = Network(replace(old.shape, feature_width=len(taps) * facts.width))
    layer = {
        name: each for name, each in old_network.state_dict().items() if name not in ("fc", "input_norm")
    }
    network.load_state_dict(layer, strict=False)
    old_features, features = _paired_features(open_shards(source.data), shards, corpus.opening)
    network.fc.copy_(
        regress(measure_features(network, features), old_network.scaled(old_features) @ old_network.fc.T)
    )

    # These models' heads are their embeddings, so one projection serves for both.
    table = TargetTable(job.target, EMBEDDING, corpus.token_weights(len(facts.tokens)))
    embedding = table.projected(
        torch.linalg.solve(table.covariance, table.covariance_with(old_tables.embedding))
    )
    head = embedding[old_tables.tokens].float()
    head *= old_tables.head.float().norm() / head.norm()
    tables = Tables(embedding, head, old_tables.tokens)
    output.mkdir(exist_ok=True)
    export.write_checkpoint(output, network, tables, taps=taps, target=job.model, context=8192, window=512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=RECIPES)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--collect-only", action="store_true")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("eagle3_gguf").setLevel(logging.INFO)

    job, recipe, cases = Job(given.size), RECIPES[given.size], read_prompts(given.prompts, MAX_TRAINING_BYTES)
    train(job.model, cases, None, replace(recipe, fit_minutes=0.0), Hardware(), data_folder=job.data)
    if given.collect_only:
        return
    if job.drafter_file is None:
        start = None if given.size == SMALLEST else job.folder / "lifted.gguf"
        if start and not start.exists():
            lift(Job(SMALLEST), job, job.folder / "lifted")
            convert_drafter(job.folder / "lifted", job.target_file, start, "f16")
        train(job.model, cases, job.output, recipe, Hardware(), init=start, data_folder=job.data)
    packed = next(known.pack for known in KNOWN if known.target == job.model)
    pack(next(job.output.glob("*.gguf")), job.target_file, packed)
    print(packed)


if __name__ == "__main__":
    main()
