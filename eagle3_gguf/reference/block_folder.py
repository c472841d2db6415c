"""This module loads a block drafter's Hugging Face folder into the reference for its backbone."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from .block import BlockReference
from .deepseek_block import V4, V41, DeepseekBlockReference
from .qwen3_block import Qwen3BlockReference


def _read_tensors(folder: Path, prefix: str = "") -> dict[str, Tensor]:
    """Reads the tensors whose names have the prefix. Shards that hold none of them need not exist."""
    index, files = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists():
        shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
        files = {file for name, file in shards.items() if name.startswith(prefix)}
    return {
        name: tensor
        for file in sorted(files)
        for name, tensor in load_file(folder / file).items()
        if name.startswith(prefix)
    }


def load_block_reference(
    folder: str | os.PathLike[str], embedding: Tensor, head: Tensor, *, fp8_cache: bool = False
) -> BlockReference:
    """Loads the drafter in `folder`. `embedding` and `head` are the target's, as [vocabulary, width].

    With `fp8_cache`, DeepSeek's drafters round their stored keys and values to FP8.
    """
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if config["architectures"][0] in (V4, V41):
        tensors = _read_tensors(folder, "mtp.")
        return DeepseekBlockReference(config, tensors, embedding, head, fp8_cache=fp8_cache)
    if fp8_cache:
        raise ValueError("only DeepSeek's drafters have an FP8 cache")
    return Qwen3BlockReference(config, _read_tensors(folder), embedding, head)
