"""The calls that both wrote a release's files and now open them. They use released import paths only."""

import hashlib
import os
import shutil
import subprocess
import sys

import gguf
from eagle3_gguf.prompt_files import read_prompts

from eagle3_gguf import Engine
from eagle3_gguf.training.recipe import Hardware, Recipe
from eagle3_gguf.training.run import train
from eagle3_gguf.training.shards import open_shards

COMMIT = "0123456789abcdef0123456789abcdef01234567"
TRAIN_FLAGS = ["-n", "24", "--epochs", "30", "--vocabulary", "64", "-t", "1", "--device", "cpu"]
RECIPE = {"max_tokens": 24, "epochs": 30.0, "vocabulary": 64}

_PRINT_CACHED_FILES = """
from eagle3_gguf.models import Models
print(Models.locate("example/tiny-GGUF", "example/tiny-eagle3", no_draft=False).drafter_file().name)
print(Models.locate("example/tiny", None, no_draft=True).target_file().name)
"""


def train_on(release, output, *, with_prompts=True, init=None, **changes):
    """Makes the call that matches TRAIN_FLAGS. Its data goes to the cache, under a hashed name."""
    cases = read_prompts(release / "prompts.jsonl") if with_prompts else None
    recipe, hardware = Recipe(**RECIPE | changes), Hardware(threads=1, n_gpu_layers=0, device="cpu")
    return train(release / "target.gguf", cases, output, recipe, hardware, init=init)


def generate(release, drafter, prompt):
    """Returns the greedy answer's tokens, and how many of them came from accepted drafts."""
    with Engine(release / "target.gguf", drafter, chain=3, ctx_size=256, threads=1, n_gpu_layers=0) as engine:
        result = engine.generate(prompt, temperature=0, max_tokens=32)
    return {"tokens": result.tokens, "accepted": result.stats.draft_n_accepted}


def digest(array):
    return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def samples_in(folder):
    samples = [shard.read(number) for shard in open_shards(folder) for number in range(len(shard.keys))]
    return [
        {"key": each.key, "prompt_length": each.prompt_length, "features": digest(each.record.features())}
        | {name: digest(array) for name, array in each.record.arrays().items()}
        for each in samples
    ]


def read_gguf(path):
    """Returns the metadata, and each tensor's type and values, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {
        each.name: (
            each.tensor_type.name,
            each.data if each.data.dtype.kind == "i" else gguf.dequantize(each.data, each.tensor_type),
        )
        for each in reader.tensors
    }


def add_to_hub_cache(home, name, files):
    """Lays out files as Hugging Face's client does after a download."""
    repository = home / "hub" / f"models--example--{name}"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    for path in files:
        shutil.copy(path, snapshot)


def offline_environment(home):
    folders = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "EAGLE3_GGUF_CACHE": home / "cache"}
    return os.environ | {name: str(path) for name, path in folders.items()} | {"HF_HUB_OFFLINE": "1"}


def cached_conversions(home):
    """Returns the file names of a drafter and a target from the hub, which depend on no path or time."""
    command = [sys.executable, "-c", _PRINT_CACHED_FILES]
    done = subprocess.run(command, env=offline_environment(home), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
