"""Converts an assistant's checkpoint to a `gemma4-assistant` GGUF."""

import logging
from pathlib import Path

from eagle3_convert.assistant.facts import ASSISTANT_ARCHITECTURE, check_assistant_target, check_shared_cache
from eagle3_convert.assistant.settings import KNOWN_KEYS, AssistantSettings
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.tensors import CHECKPOINT_EMBEDDING, CHECKPOINT_HEAD, with_common_names
from eagle3_convert.drafters.unknown_keys import unknown_key_warnings
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, Gguf, Source
from eagle3_convert.readers.weights import open_weights
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers.writer import Conversion, write_gguf

_CONFIG_ARCHITECTURES = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
# transformers uses these tensors to score only a shortlist of tokens. llama.cpp scores all of them.
_SHORTLIST = "masked_embedding."

logger = logging.getLogger(__name__)


def is_assistant(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.architecture in _CONFIG_ARCHITECTURES


def refuse_overrides(overrides: Overrides, name: str) -> None:
    if overrides:
        raise Eagle3Error(f"{overrides.flags()[0]} does not apply to {name}, a Gemma 4 assistant. Drop it.")


def _entries(settings: AssistantSettings) -> list[TensorEntry]:
    config = settings.config
    width, mlp = config.count("hidden_size"), config.count("intermediate_size")
    target_width = config.count("backbone_hidden_size")
    entries = [
        TensorEntry(CHECKPOINT_EMBEDDING, "token_embd.weight", (config.count("vocab_size"), width)),
        TensorEntry("norm.weight", "output_norm.weight", (width,)),
        TensorEntry("pre_projection.weight", "nextn.pre_projection.weight", (width, 2 * target_width)),
        TensorEntry("post_projection.weight", "nextn.post_projection.weight", (target_width, width)),
    ]
    for index, layer in enumerate(settings.layers):
        queries = config.count("num_attention_heads") * layer.head_size
        rows: list[tuple[str, str, tuple[int, ...]]] = [
            ("input_layernorm.weight", "attn_norm", (width,)),
            ("self_attn.q_proj.weight", "attn_q", (queries, width)),
            ("self_attn.q_norm.weight", "attn_q_norm", (layer.head_size,)),
            ("self_attn.o_proj.weight", "attn_output", (width, queries)),
            ("post_attention_layernorm.weight", "post_attention_norm", (width,)),
            ("pre_feedforward_layernorm.weight", "ffn_norm", (width,)),
            ("mlp.gate_proj.weight", "ffn_gate", (mlp, width)),
            ("mlp.up_proj.weight", "ffn_up", (mlp, width)),
            ("mlp.down_proj.weight", "ffn_down", (width, mlp)),
            ("post_feedforward_layernorm.weight", "post_ffw_norm", (width,)),
            ("layer_scalar", "layer_output_scale", (1,)),
        ]
        entries += [
            TensorEntry(f"layers.{index}.{source}", f"blk.{index}.{name}.weight", shape)
            for source, name, shape in rows
        ]
    return entries


def plan_assistant(checkpoint: Checkpoint, target: TargetFacts | None) -> Conversion:
    """Checks the assistant, and returns the plan of its GGUF, which takes the tokenizer of `target`.

    With no `target` the plan is incomplete, and must not be written.
    """
    settings = AssistantSettings.read(checkpoint.config)
    keys, factors, config = settings.to_metadata(), settings.rope_factors(), settings.config
    if target:
        width, vocabulary_size = config.count("backbone_hidden_size"), config.count("vocab_size")
        target.check_fit(checkpoint.argument, width=width, vocabulary_size=vocabulary_size, taps=[])
    # The head is tied to the embedding, so a copy of it adds nothing.
    weights = {
        name: weight
        for name, weight in with_common_names(open_weights(checkpoint), checkpoint.argument).items()
        if name != CHECKPOINT_HEAD and not name.startswith(_SHORTLIST)
    }
    check_manifest(entries := _entries(settings), weights, checkpoint.argument)
    tokenizer = target.tokenizer if target else {}
    derived = {"rope_freqs.weight": factors}
    conversion = Conversion(
        checkpoint.name, ASSISTANT_ARCHITECTURE, keys, tokenizer, entries, weights, derived
    )
    if target:
        check_assistant_target(target, conversion.header())
    return conversion


def convert_assistant(
    checkpoint: Checkpoint, target: Source, output: Path, outtype: str, overrides: Overrides
) -> None:
    refuse_overrides(overrides, checkpoint.argument)
    conversion = plan_assistant(checkpoint, TargetFacts.read(target))
    if isinstance(target, Gguf):
        check_shared_cache(target.header, conversion.header())
    for warning in unknown_key_warnings(checkpoint.config, KNOWN_KEYS, ["text_config"]):
        logger.warning("%s", warning)
    if checkpoint.config.flag("use_ordered_embeddings"):
        logger.info("Its head will score every token, since llama.cpp does not use the centroids' shortlist.")
    write_gguf(conversion, output, outtype)
