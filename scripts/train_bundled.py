"""Trains and packs a bundled drafter. It resumes if interrupted, as `eagle3-gguf train` does.

python scripts/train_bundled.py 135M --prompts train-prompts.jsonl

Each larger model's drafter starts from the bundled one of the next smaller model.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from eagle3_convert import convert_drafter
from eagle3_convert.eagle3.packing import pack
from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.cache import cache_folder
from eagle3_gguf.models.known import pack_of
from eagle3_gguf.system.cpu import default_threads
from eagle3_gguf.text.prompt_files import MAX_TRAINING_BYTES, read_prompts
from eagle3_gguf.training import export
from eagle3_gguf.training.corpus import Corpus
from eagle3_gguf.training.existing_drafter import ExistingDrafter
from eagle3_gguf.training.initialisation import measure_features, regress
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Hardware, Recipe, choose_taps
from eagle3_gguf.training.run import run_training
from eagle3_gguf.training.shards import open_shards
from eagle3_gguf.training.tables import Tables, TargetTable

# These times suit two cores of a Zen 3.
RECIPES = {
    "135M": Recipe(collect_minutes=21, fit_minutes=16),
    "360M": Recipe(collect_minutes=25, fit_minutes=10),
    "1.7B": Recipe(collect_minutes=43, epochs=3, adapting_rate=0.003),
}
STARTS_FROM = {"360M": "135M", "1.7B": "360M"}
_PAIRED_TOKENS = 16_000  # answer tokens


class Job:
    """The target of one size, and the folders in which its drafter is trained."""

    def __init__(self, size: str) -> None:
        self.model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        self.target_file = ModelSources.locate(self.model, None, no_draft=True).target_file()
        self.target = GgufRows(self.target_file)
        self.folder = cache_folder() / "training" / f"bundled-{size}"
        self.data, self.output = self.folder / "data", self.folder / "drafter"


def _paired_features(source: Job, taps: list[int], corpus: Corpus) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the source model's hidden states for some of the corpus's texts, and the corpus's own."""
    pairs, size = [], Recipe.ctx_size
    with LlamaModel(source.target_file) as model:
        context = TargetContext(model, cells=size, batch_size=size, taps=taps, threads=default_threads())
        for sample in next(corpus.batches(min(_PAIRED_TOKENS, corpus.answer_tokens), seed=0)):
            batch, rows = Batch(), range(corpus.opening, len(sample.record))
            batch.extend(sample.record.tokens.tolist(), 0, [0], output=False)
            context.truncate(0, 0)
            context.decode(batch)
            pairs.append((context.features(rows), sample.record.features()[rows]))
    first, second = (torch.from_numpy(np.concatenate(each)) for each in zip(*pairs, strict=True))
    return first, second


@torch.no_grad()
def lift(source: Job, job: Job, output: Path) -> None:
    """Rewires one model's drafter for another with the same tokenizer, by least squares.

    The small model's answers cost a fraction to collect, and most of what they teach is about the language.
    """
    if (
        bundled := ModelSources.locate(source.model, None, no_draft=False, keep_bundled=True).drafter_file()
    ) is None:
        raise SystemExit(f"Train the drafter of {source.model} first.")
    old = ExistingDrafter(bundled, source.target)
    old_network, old_tables = old.network(), old.tables()
    facts, corpus = TargetFacts.from_header(job.target.header), Corpus(open_shards(job.data))
    taps = choose_taps(facts.layers)

    network = Network(replace(old.shape, feature_width=len(taps) * facts.width))
    layer = {
        name: each for name, each in old_network.state_dict().items() if name not in ("fc", "input_norm")
    }
    network.load_state_dict(layer, strict=False)
    old_features, features = _paired_features(source, old.taps, corpus)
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
    if not given.prompts.is_file():
        parser.error(f"{given.prompts} is not a file. Give --prompts one with thousands of prompts.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("eagle3_gguf").setLevel(logging.INFO)

    job, recipe, cases = Job(given.size), RECIPES[given.size], read_prompts(given.prompts, MAX_TRAINING_BYTES)
    run_training(job.model, cases, None, replace(recipe, fit_minutes=0.0), Hardware(), data_folder=job.data)
    if given.collect_only:
        return
    if not any(job.output.glob("*.gguf")):
        start = job.folder / "lifted.gguf" if given.size in STARTS_FROM else None
        if start and not start.exists():
            lift(Job(STARTS_FROM[given.size]), job, job.folder / "lifted")
            convert_drafter(job.folder / "lifted", job.target_file, start, "f16")
        run_training(job.model, cases, job.output, recipe, Hardware(), init=start, data_folder=job.data)
    pack(next(job.output.glob("*.gguf")), job.target_file, packed := pack_of(job.model))
    print(packed)


if __name__ == "__main__":
    main()
