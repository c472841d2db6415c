"""Converts a target's checkpoint to a GGUF with the tensors that llama.cpp's converter writes."""

from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.readers.weights import FP8_TYPES, Weight, open_weights
from eagle3_convert.targets.families import FAMILIES, Family, family_of, text_config
from eagle3_convert.targets.plan import TargetPlan, layer_prefix
from eagle3_convert.targets.remedy import pass_a_gguf
from eagle3_convert.targets.sampling import recommended_sampling
from eagle3_convert.targets.tokenizer import read_tokenizer
from eagle3_convert.transformer.layer import LayerSettings
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, Conversion, check_output_type, write_gguf

MAX_LAYERS = 512  # llama.cpp aborts on a model with more.


def is_convertible(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint belongs to a family that `convert_target` supports."""
    return family_of(checkpoint.config) is not None


def convert_target(
    source: ModelArgument | Source, output: ModelArgument, outtype: str = DEFAULT_OUTPUT_TYPE
) -> None:
    """Writes the full model `source` to `output`."""
    outtype = check_output_type(outtype)
    write_gguf(_conversion(require_checkpoint(locate(source))), Path(output), outtype)


def _conversion(checkpoint: Checkpoint) -> Conversion:
    remedy = pass_a_gguf(checkpoint)
    if (family := family_of(checkpoint.config)) is None:
        *names, last = (each.name for each in FAMILIES)
        raise Eagle3Error(
            f"{checkpoint.config.describe('architectures')}, and only {', '.join(names)} and {last} convert. "
            f"{remedy}"
        )
    plan = _plan(family, text_config(checkpoint.config), remedy)
    tokenizer = read_tokenizer(checkpoint, plan.config.count("vocab_size")) | recommended_sampling(checkpoint)
    tensors = _tensors(checkpoint, plan)
    entries, weights = [entry for entry, _ in tensors], {entry.source: weight for entry, weight in tensors}
    return Conversion(
        checkpoint.name, family.architecture, plan.settings, tokenizer, entries, weights, plan.derived
    )


def _plan(family: Family, config: CheckpointConfig, remedy: str) -> TargetPlan:
    # Whatever no trait handles must have the value that it has in Llama.
    handled = {key: None for trait in family.traits for key in trait.settings}
    layer = LayerSettings.read(CheckpointConfig(config.values | handled, config.origin), remedy)
    if layer.rope.kind == "llama3" and not family.llama3_scaling:
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        raise config.unsupported(key, f"llama.cpp has no llama3 scaling for {family.name}.")
    if (blocks := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")
    layers = [
        layer.entries(layer_prefix(block), block, input_width=layer.width, interleave=family.interleave)
        for block in range(blocks)
    ]
    settings = {
        "block_count": metadata.count(blocks),
        "vocab_size": metadata.count(config.count("vocab_size")),
        **layer.metadata(),
    }
    plan = TargetPlan(config, remedy, layer, layers, settings, layer.derived_tensors())
    for trait in family.traits:
        trait.apply(plan)
    return plan


def _tensors(checkpoint: Checkpoint, plan: TargetPlan) -> list[tuple[TensorEntry, Weight]]:
    """Checks the checkpoint's tensors against the plan, and returns those to write."""
    weights: dict[str, Weight] = {}
    for stored_name, weight in open_weights(checkpoint).items():
        if (name := plan.rename(stored_name)) is None:
            continue
        if name in weights:
            raise Eagle3Error(f"{checkpoint.argument} has {name} under two names. Download it again.")
        if weight.type in FP8_TYPES:
            raise Eagle3Error(f"{stored_name} in {checkpoint.argument} is FP8. {plan.remedy}")
        weights[name] = weight

    by_token = (plan.config.count("vocab_size"), plan.layer.width)
    entries = [
        TensorEntry("model.embed_tokens.weight", "token_embd.weight", by_token),
        *(entry for layer in plan.layers for entry in layer),
        TensorEntry("model.norm.weight", "output_norm.weight", (plan.layer.width,)),
    ]
    if "lm_head.weight" in weights or not plan.config.flag("tie_word_embeddings"):
        entries.append(TensorEntry("lm_head.weight", "output.weight", by_token))
    check_manifest(entries, weights, checkpoint.argument)

    tensors = [(entry, weights[entry.source]) for entry in entries]
    for rewrite in plan.rewrites:
        tensors = [written for entry, weight in tensors for written in rewrite(entry, weight)]
    return tensors
