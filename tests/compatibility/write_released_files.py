"""Writes a tiny file of each kind that a release leaves on a user's disk, and records what is in them.

Run it on the commit that is being released, from the project's root:

    python -m tests.compatibility.write_released_files tests/compatibility/releases/VERSION

The tests read every folder in releases/. Never write over the folder of an earlier release.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from eagle3_convert.gguf_rows import GgufRows
from eagle3_convert.packing import Pack, pack
from eagle3_gguf.training.saving import SavedFit

from eagle3_convert import convert_drafter, convert_target
from eagle3_gguf.training.shards import open_shards
from tests.compatibility import released_files
from tests.support import fit_block, tiny_blocks, tiny_models

SMALL = {"intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
PROMPT = "Once upon a time"
PROMPTS = [
    *({"prompt": text} for text in ("Hi", "Why?", "Go on", "Café", "1 + 1")),
    {"messages": [{"role": "user", "content": "Bye"}]},
]
STEPS_BEFORE_THE_INTERRUPTION = 8


def write_drafters(release, home, model):
    """The target is named by a hub id, so that the checkpoint holds no path of this machine."""
    random, prompts, output, data = np.random.default_rng(0), home / "many.txt", home / "out", home / "data"
    prompts.write_text("\n".join("".join(map(chr, random.integers(97, 123, 9))) for _ in range(200)))
    command = [sys.executable, "-m", "eagle3_gguf", "train", "-m", "example/tiny-GGUF", "--prompts", prompts]
    command += [
        "-o",
        output,
        "--data",
        data,
        "-n",
        "48",
        "--vocabulary",
        "224",
        "--outtype",
        "q8_0",
        "-t",
        "1",
    ]
    subprocess.run(command, env=released_files.offline_environment(home), check=True)
    (release / "checkpoint").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(output / name, release / "checkpoint")
    shutil.copy(next(output.glob("*.gguf")), release / "eagle3.gguf")
    target = release / "target.gguf"
    pack(release / "eagle3.gguf", target, release / "drafter.eagle3-pack")
    Pack(release / "drafter.eagle3-pack").unpack(GgufRows(target), release / "unpacked.gguf")

    shards = open_shards(data)
    records = [shard.read(number).record for shard in shards for number in range(len(shard.keys))]
    texts = [(each.tokens.tolist(), torch.from_numpy(each.features())) for each in records]
    tables = [torch.from_numpy(model.tensors[f"{name}.weight"]) for name in ("model.embed_tokens", "lm_head")]
    block = tiny_blocks.dspark(model, taps=shards[0].origin.taps, num_hidden_layers=1, **SMALL)
    folder = fit_block.fit(block, *tables, texts, 600).save(home / "dspark")
    convert_drafter(folder, target, release / "dspark.gguf", "q8_0")


def write_unfinished_fit(release, home):
    """Interrupts a run just after it has saved, and returns the progress that it saved."""
    save, progress = SavedFit.save, {}

    def save_and_interrupt(self, fit):
        save(self, fit)
        if fit.progress.steps == STEPS_BEFORE_THE_INTERRUPTION:
            progress.update(asdict(fit.progress))
            raise KeyboardInterrupt

    with (
        mock.patch("eagle3_gguf.training.fit.SAVE_SECONDS", 0),
        mock.patch.object(SavedFit, "save", save_and_interrupt),
        suppress(KeyboardInterrupt),
    ):
        released_files.train_on(release, home / "interrupted")
    shutil.copytree(home / "cache" / "training", release / "training", ignore=shutil.ignore_patterns(".lock"))
    return progress


def summary_of(trained):
    return json.loads((trained.drafter.parent / "training.json").read_text())


def main(release, home):
    release.mkdir(parents=True)
    os.environ["EAGLE3_GGUF_CACHE"] = str(home / "cache")
    model = tiny_models.target(hidden_size=32, num_hidden_layers=5, **SMALL)
    convert_target(model.save(home / "tiny"), release / "target.gguf", "f32")
    shutil.copy(home / "tiny" / "config.json", release / "target-config.json")
    (release / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in PROMPTS))
    released_files.add_to_hub_cache(home, "tiny", (home / "tiny").iterdir())
    released_files.add_to_hub_cache(home, "tiny-GGUF", [release / "target.gguf"])
    write_drafters(release, home, model)
    released_files.add_to_hub_cache(home, "tiny-eagle3", (release / "checkpoint").iterdir())

    progress = write_unfinished_fit(release, home)
    resumed = released_files.train_on(release, home / "resumed")
    adapted = released_files.train_on(
        release, home / "adapted", init=release / "eagle3.gguf", vocabulary=None, epochs=1.0
    )
    unprompted = released_files.train_on(release, None, with_prompts=False, collect_minutes=0, fit_minutes=0)
    drafters = ("eagle3.gguf", "dspark.gguf", "unpacked.gguf")
    recorded = {
        "prompt": PROMPT,
        "answers": {name: released_files.generate(release, release / name, PROMPT) for name in drafters},
        "samples": released_files.samples_in(resumed.data),
        "interrupted": progress,
        "resumed": summary_of(resumed),
        "adapted_run": summary_of(adapted)["run"],
        "folder_without_prompts": unprompted.data.name,
        "cached_conversions": released_files.cached_conversions(home),
    }
    (release / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
