"""An EAGLE-3 checkpoint as an `eagle3` GGUF."""

import logging
from pathlib import Path
from typing import Any

from eagle3_convert import metadata
from eagle3_convert.config import Config
from eagle3_convert.dialects import TAP_COUNT, Dialect, choose_taps, find_dialect, named_target
from eagle3_convert.draft_vocabulary import HEAD, MAPS, read_draft_ids
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.layer import Layer, refuse_settings
from eagle3_convert.manifest import Entry, check_manifest
from eagle3_convert.rope import DEFAULT_BASE
from eagle3_convert.sources import Checkpoint, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.target_facts import TargetFacts, check_roles
from eagle3_convert.weights import Weight, open_weights
from eagle3_convert.writer import DEFAULT_OUTPUT_TYPE, Conversion, check_output_type, write_gguf

_EMBEDDING = "embed_tokens.weight"
_REMEDY = "Use a drafter that was trained without it."
# Variants of EAGLE-3, each with the values that mean the original.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "num_hidden_layers": (1,),
    "bias": (False,),
    "fc_bias": (False,),
    "fc_norm": (False,),
    "norm_before_fc": (False,),
    "norm_output": (False,),
    "num_aux_hidden_states": (TAP_COUNT,),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "parallel_draft_step": (1,),
    "parallel_drafting": (False,),
}

logger = logging.getLogger(__name__)


def convert_drafter(
    source: ModelArgument | Source,
    target: ModelArgument | Source | None,
    output: ModelArgument,
    outtype: str = DEFAULT_OUTPUT_TYPE,
) -> None:
    """Write the drafter `source` to `output`. Without `target`, use the one that its config names."""
    outtype = check_output_type(outtype)
    checkpoint = require_checkpoint(locate(source, drafter=True))
    target = find_target(checkpoint, target)
    check_roles(target, checkpoint, "--target", "SOURCE")
    write_gguf(_plan(checkpoint, target), Path(output), outtype)


def find_target(drafter: Checkpoint, target: ModelArgument | Source | None) -> Source:
    if target is not None:
        return locate(target)
    if (named := named_target(drafter.config)) is None:
        raise Eagle3Error(
            f"{drafter.config.origin} does not name the model that it drafts for. "
            "Pass that model with --target: a GGUF, a checkpoint folder or a Hugging Face id."
        )
    try:
        return locate(named)
    except Eagle3Error as error:
        raise Eagle3Error(
            f"{drafter.config.origin} names a target; override it with --target. {error}"
        ) from error


def _plan(checkpoint: Checkpoint, target_source: Source) -> Conversion:
    name = checkpoint.argument
    dialect = find_dialect(checkpoint.config)
    config = checkpoint.config.overlaid("transformer_layer_config").overlaid("eagle_config")
    for section in (checkpoint.config, config):
        refuse_settings(section, _NEUTRAL_VALUES, _REMEDY)
    if config.section("transformer_layer_config").get("model_type", "llama") != "llama":
        # speculators builds the layer of that model type, q/k norms and all.
        raise config.unsupported("model_type", "Use a drafter with a Llama layer.")
    layer = Layer.read(config, _REMEDY)

    target = TargetFacts.read(target_source)
    taps = choose_taps(checkpoint.config, dialect, target.layers)
    vocabulary_size = config.count("vocab_size", len(target.tokens))
    weights = open_weights(checkpoint)
    _check_layout(weights, dialect, name)
    target_width = _expected_target_width(config, layer, weights)
    target.check_fit(name, width=target_width, vocabulary_size=vocabulary_size, taps=taps)

    draft_ids = read_draft_ids(weights, vocabulary_size, name)
    head_rows = vocabulary_size if draft_ids is None else len(draft_ids)
    _check_borrowing(config, weights, layer.width == target.width, head_rows, name)
    entries = _entries(dialect, layer, target.width) + [
        entry
        for entry in (
            Entry(_EMBEDDING, "token_embd.weight", (vocabulary_size, layer.width)),
            Entry(HEAD, "output.weight", (head_rows, layer.width)),
        )
        if entry.source in weights
    ]
    check_manifest(entries, {key: weight for key, weight in weights.items() if key not in MAPS}, name)

    if dialect.trains_at_default_rope_base and layer.rope.base != DEFAULT_BASE:
        logger.warning(
            "%s's trainer can ignore rope_theta. The config's %g is written; setting it to %g may raise "
            "acceptance.",
            dialect.name, layer.rope.base, DEFAULT_BASE,
        )  # fmt: skip

    settings = {
        "block_count": metadata.count(1),
        "vocab_size": metadata.count(vocabulary_size),
        **layer.metadata(),
        "target_layers": metadata.integers(taps),
        "extract_layers": metadata.integers(taps),  # the name that llama.cpp's messages give it
        "target_hidden_size": metadata.count(target.width),
        "target_block_count": metadata.count(target.layers),
        "norm_before_residual": metadata.flag(config.flag("norm_before_residual")),
    }
    derived = layer.derived_tensors() | ({} if draft_ids is None else {"d2t": draft_ids})
    return Conversion(checkpoint.name, "eagle3", settings, target.tokenizer, entries, weights, derived)


def _entries(dialect: Dialect, layer: Layer, target_width: int) -> list[Entry]:
    return [
        Entry("fc.weight", "fc.weight", (layer.width, TAP_COUNT * target_width)),
        Entry(f"{dialect.layer_prefix}hidden_norm.weight", "blk.0.attn_norm_2.weight", (layer.width,)),
        *layer.entries(dialect.layer_prefix, 0, input_width=2 * layer.width, interleave=True),
        Entry("norm.weight", "output_norm.weight", (layer.width,)),
    ]


def _check_layout(weights: dict[str, Weight], dialect: Dialect, name: str) -> None:
    if not any(key.startswith(dialect.layer_prefix) for key in weights):
        raise Eagle3Error(
            f"{name} has a {dialect.name} config but no {dialect.layer_prefix}* tensors, so it is an EAGLE-1 "
            "or EAGLE-2 drafter, or another trainer's export. Use an EAGLE-3 drafter in a supported layout."
        )


def _expected_target_width(config: Config, layer: Layer, weights: dict[str, Weight]) -> int:
    if config.get("target_hidden_size") is not None:
        return config.count("target_hidden_size")
    # Only a drafter with its own embedding can differ in width, and then fc tells by how much.
    fc = weights.get("fc.weight")
    if _EMBEDDING in weights and fc and len(fc.shape) == 2 and fc.shape[1] % TAP_COUNT == 0:
        return fc.shape[1] // TAP_COUNT
    return layer.width


def _check_borrowing(
    config: Config, weights: dict[str, Weight], same_width: bool, head_rows: int, name: str
) -> None:
    """A missing embedding or head is the target's at run time, which only some drafters can live with."""
    if config.count("draft_vocab_size", head_rows) != head_rows:
        found = f"{HEAD} has {head_rows} rows" if HEAD in weights else f"{HEAD} and d2t are missing"
        raise Eagle3Error(f"{config.describe('draft_vocab_size')}, but {found}. Use the complete checkpoint.")
    if HEAD not in weights and _EMBEDDING in weights and config.flag("tie_word_embeddings"):
        raise config.unsupported("tie_word_embeddings", f"Save a copy of the embedding as {HEAD}.")
    for key in (_EMBEDDING, HEAD):
        if key not in weights and not same_width:
            raise Eagle3Error(
                f"{name} has no {key} and cannot borrow the target's, whose hidden size differs. "
                "Use the complete checkpoint."
            )
