"""An EAGLE-3 checkpoint as an `eagle3` GGUF. Block drafters are passed on."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.block.conversion import convert_block, is_block_drafter
from eagle3_convert.drafters.draft_vocabulary import HEAD, MAPS, read_draft_ids
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.drafters.taps import GIVEN, Taps, read_taps
from eagle3_convert.drafters.tensors import folded, without_padding
from eagle3_convert.eagle3.checkpoint import (
    EMBEDDING,
    FC_BIAS,
    INPUT_NORM,
    DrafterCheckpoint,
    settings_of,
    tap_norm,
)
from eagle3_convert.eagle3.config_warnings import config_warnings, hint
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.dialects import TAP_COUNT, holds_dspark, named_target
from eagle3_convert.readers.manifest import Entry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.targets.facts import TargetFacts, check_roles
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, Conversion, check_output_type, write_gguf

_FC = "fc.weight"

logger = logging.getLogger(__name__)


def convert_drafter(
    source: ModelArgument | Source,
    target: ModelArgument | Source | None,
    output: ModelArgument,
    outtype: str = DEFAULT_OUTPUT_TYPE,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    """Write the drafter `source` to `output`. Without `target`, use the one that its config names."""
    outtype = check_output_type(outtype)
    checkpoint = require_checkpoint(locate(source, drafter=True))
    target = find_target(checkpoint, target)
    check_roles(target, checkpoint, "--target", "SOURCE")
    if is_block_drafter(checkpoint):
        return convert_block(checkpoint, TargetFacts.read(target), Path(output), outtype, overrides)
    settings_of(checkpoint)  # refuses what it can before the target is fetched
    facts, drafter = TargetFacts.read(target), DrafterCheckpoint.read(checkpoint, overrides)
    taps = (
        read_taps(checkpoint.config, drafter.dialect, facts.layers)
        if overrides.taps is None
        else Taps(tuple(overrides.taps), GIVEN)
    )
    if overrides.taps is not None and max(taps.layers) > facts.layers:
        raise Eagle3Error(
            f"{facts.name} has {facts.layers} layers, so a tap is at most {facts.layers}. Correct --taps."
        )
    conversion, wiring = plan_eagle3(drafter, taps, facts)

    logger.info(
        "%s's layout. It taps the inputs of layers %s: %s.",
        drafter.dialect.name,
        list(taps.layers),
        taps.rule,
    )
    if advice := hint(drafter, overrides):
        logger.info("%s", advice)
    if found := config_warnings(drafter, taps, overrides):
        logger.warning("%s `eagle3-gguf check` tests the result.", " ".join(found))
    write_gguf(replace(conversion, name=checkpoint.name), Path(output), outtype)
    wiring.warn_of_host_steps()


def find_target(drafter: Checkpoint, target: ModelArgument | Source | None) -> Source:
    if target is not None:
        return locate(target)
    if holds_dspark(drafter.config):
        return drafter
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


def plan_eagle3(
    drafter: DrafterCheckpoint, taps: Taps, target: TargetFacts | None
) -> tuple[Conversion, Wiring]:
    """With no `target` it checks all that it can, but the conversion is not one to write."""
    name, config, layer, weights = drafter.name, drafter.config, drafter.layer, dict(drafter.weights)
    layers = taps.layers or (0,) * TAP_COUNT
    width = _target_width(drafter, taps, len(layers), target)
    vocabulary_size = config.count("vocab_size", len(target.tokens) if target else None)
    if target:
        weights, vocabulary_size = without_padding(weights, vocabulary_size, len(target.tokens))
        target.check_fit(name, width=width, vocabulary_size=vocabulary_size, taps=list(layers))
    if drafter.ties_head:
        weights[HEAD] = weights[EMBEDDING]
    draft_ids = read_draft_ids(weights, vocabulary_size, name)
    head_rows = vocabulary_size if draft_ids is None else len(draft_ids)
    _check_borrowing(drafter, set(weights), layer.width == width, head_rows)

    prefix, features = drafter.dialect.layer_prefix, len(layers) * width
    optional = [
        Entry(EMBEDDING, "token_embd.weight", (vocabulary_size, layer.width)),
        Entry(HEAD, "output.weight", (head_rows, layer.width)),
    ]
    entries = [
        Entry(f"{prefix}hidden_norm.weight", "blk.0.attn_norm_2.weight", (layer.width,)),
        *layer.entries(prefix, 0, input_width=2 * layer.width, interleave=True),
        Entry("norm.weight", "output_norm.weight", (layer.width,)),
        *(entry for entry in optional if entry.source in weights),
    ]
    norms = _feature_norms(drafter, len(layers), width)
    bias = [Entry(FC_BIAS, "", (layer.width,))] if FC_BIAS in weights else []
    expected = [Entry(_FC, _FC, (layer.width, features)), *entries, *norms, *bias]
    check_manifest(expected, {key: weight for key, weight in weights.items() if key not in MAPS}, name)

    graph_norms = INPUT_NORM in weights and len(layers) == TAP_COUNT
    wiring = Wiring(
        layers,
        width,
        None if graph_norms or not norms else "all_taps" if INPUT_NORM in weights else "each_tap",
        tuple(_finite(drafter, bias).tolist()),
        drafter.norm_output,
        drafter.sliding_window,
        target is not None and Wiring.misreads_last_tap(layers, target.layers, target.architecture),
    )
    gains = _finite(drafter, norms) if wiring.feature_norm else None
    weights[_FC] = folded(weights[_FC], gains, TAP_COUNT * wiring.graph_width)
    entries = [Entry(_FC, _FC, weights[_FC].shape), *entries, *(norms if graph_norms else ())]

    settings = {
        "block_count": metadata.count(1),
        "vocab_size": metadata.count(vocabulary_size),
        **layer.metadata(),
        **wiring.metadata(),
        **({"target_block_count": metadata.count(target.layers)} if target else {}),
        "norm_before_residual": metadata.flag(drafter.norm_before_residual),
        **({"norm_before_fc": metadata.flag(True)} if graph_norms else {}),
        **(
            {"draft_window": metadata.count(config.count("draft_window"))}
            if config.get("draft_window")
            else {}
        ),
        "dialect": metadata.text(drafter.dialect.name),
        "tap_rule": metadata.text(taps.rule),
    }
    derived = layer.derived_tensors() | ({} if draft_ids is None else {"d2t": draft_ids})
    tokenizer = target.tokenizer if target else {}
    return Conversion(name, "eagle3", settings, tokenizer, entries, weights, derived), wiring


def _feature_norms(drafter: DrafterCheckpoint, taps: int, width: int) -> list[Entry]:
    if INPUT_NORM in drafter.weights:
        if tap_norm(0) in drafter.weights:
            raise Eagle3Error(
                f"{drafter.name} has both norm_before_fc and fc_norm, in no known order. Use another."
            )
        return [Entry(INPUT_NORM, "enc.output_norm.weight", (taps * width,))]
    has_any = any(key.startswith("fc_norm.") for key in drafter.weights)
    return [Entry(tap_norm(index), "", (width,)) for index in range(taps) if has_any]


def _finite(drafter: DrafterCheckpoint, vectors: list[Entry]) -> NDArray[np.float32]:
    """Side by side."""
    values = [drafter.weights[entry.source].read() for entry in vectors]
    for entry, vector in zip(vectors, values, strict=True):
        if not np.isfinite(vector).all():
            raise Eagle3Error(f"{entry.source} in {drafter.name} holds non-finite values. Download it again.")
    return np.concatenate([np.zeros(0, np.float32), *values])


def _target_width(drafter: DrafterCheckpoint, taps: Taps, count: int, target: TargetFacts | None) -> int:
    """As the drafter expects it."""
    config, fc = drafter.config, drafter.weights.get(_FC)
    columns = fc.shape[1] if fc and len(fc.shape) == 2 else 0
    if config.get("target_hidden_size") is not None:
        width = config.count("target_hidden_size")
    elif EMBEDDING not in drafter.weights:
        width = drafter.layer.width
    # Only a drafter with its own embedding can differ in width, and then fc tells by how much.
    elif target and target.width == drafter.layer.width and columns % target.width == 0:
        width = target.width
    else:
        width = columns // count if columns and columns % count == 0 else drafter.layer.width
    if columns and columns % width == 0 and columns // width != count:
        raise Eagle3Error(
            f"fc.weight in {drafter.name} takes {columns // width} taps of width {width}, but there are "
            f"{count} ({taps.rule}). Give the right layer inputs with --taps."
        )
    return width


def _check_borrowing(drafter: DrafterCheckpoint, tensors: set[str], same_width: bool, head_rows: int) -> None:
    """A missing embedding or head is the target's at run time, which only some drafters can live with."""
    config = drafter.config
    stored_rows = (
        drafter.weights[HEAD].shape[0] if HEAD in drafter.weights and drafter.weights[HEAD].shape else None
    )
    if config.count("draft_vocab_size", head_rows) not in (head_rows, stored_rows):
        found = f"{HEAD} has {head_rows} rows" if HEAD in drafter.weights else f"{HEAD} and d2t are missing"
        raise Eagle3Error(f"{config.describe('draft_vocab_size')}, but {found}. Use the complete checkpoint.")
    for key in (EMBEDDING, HEAD):
        if key not in tensors and not same_width:
            raise Eagle3Error(
                f"{drafter.name} has no {key} and cannot borrow the target's, whose hidden size differs. "
                "Use the complete checkpoint."
            )
