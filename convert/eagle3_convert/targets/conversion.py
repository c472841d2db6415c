"""Converts a Llama or Qwen3 checkpoint to a GGUF with the tensors that llama.cpp's converter writes."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.readers.weights import FP8_TYPES, open_weights
from eagle3_convert.targets.tokenizer import PASS_A_GGUF, read_tokenizer
from eagle3_convert.transformer.layer import LayerSettings
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, Conversion, check_output_type, write_gguf

MAX_LAYERS = 512  # llama.cpp aborts on a model with more.


@dataclass(frozen=True)
class _Family:
    """The ways in which one family of models differs from the others in a GGUF."""

    architecture: str
    interleave: bool  # whether its graph rotates adjacent channels
    head_norms: bool  # whether it normalises each head's queries and keys


_FAMILIES = {
    "LlamaForCausalLM": _Family("llama", interleave=True, head_norms=False),
    "Qwen3ForCausalLM": _Family("qwen3", interleave=False, head_norms=True),
}


def is_convertible(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint belongs to a family that `convert_target` supports."""
    return checkpoint.config.architecture in _FAMILIES


def convert_target(
    source: ModelArgument | Source, output: ModelArgument, outtype: str = DEFAULT_OUTPUT_TYPE
) -> None:
    """Writes the full model `source` to `output`."""
    outtype = check_output_type(outtype)
    write_gguf(_plan(require_checkpoint(locate(source))), Path(output), outtype)


def _plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    if (family := _FAMILIES.get(config.architecture)) is None:
        raise Eagle3Error(
            f"{config.describe('architectures')}, and only {' and '.join(_FAMILIES)} convert. {PASS_A_GGUF}"
        )
    layer = LayerSettings.read(config, PASS_A_GGUF)
    blocks, vocabulary_size = config.count("num_hidden_layers"), config.count("vocab_size")
    if blocks > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")
    tokenizer = read_tokenizer(checkpoint, vocabulary_size)
    weights = open_weights(checkpoint)

    if quantised := [name for name, weight in weights.items() if weight.type in FP8_TYPES]:
        raise Eagle3Error(f"{quantised[0]} in {checkpoint.argument} is FP8. {PASS_A_GGUF}")
    entries = [TensorEntry("model.embed_tokens.weight", "token_embd.weight", (vocabulary_size, layer.width))]
    for block in range(blocks):
        entries += _block_entries(family, layer, block)
    entries.append(TensorEntry("model.norm.weight", "output_norm.weight", (layer.width,)))
    if "lm_head.weight" in weights or not config.flag("tie_word_embeddings"):
        entries.append(TensorEntry("lm_head.weight", "output.weight", (vocabulary_size, layer.width)))
    check_manifest(entries, weights, checkpoint.argument)

    settings = {
        "block_count": metadata.count(blocks),
        "vocab_size": metadata.count(vocabulary_size),
        **layer.metadata(),
    }
    derived = layer.derived_tensors()
    return Conversion(checkpoint.name, family.architecture, settings, tokenizer, entries, weights, derived)


def _block_entries(family: _Family, layer: LayerSettings, block: int) -> list[TensorEntry]:
    prefix = f"model.layers.{block}."
    entries = layer.entries(prefix, block, input_width=layer.width, interleave=family.interleave)
    return entries + (layer.head_norms(prefix, block) if family.head_norms else [])
