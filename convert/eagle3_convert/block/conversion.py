"""Converts a block drafter's checkpoint to a `dflash` GGUF."""

import logging
from dataclasses import replace
from pathlib import Path

from eagle3_convert.block import deepseek, qwen3
from eagle3_convert.block.known_keys import known_keys
from eagle3_convert.block.mask_embedding import MASK_FILE, with_mask_embedding
from eagle3_convert.drafters.detection import holds_dspark
from eagle3_convert.drafters.layer_options import bias_options, own_graph_note
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.drafters.unknown_keys import unknown_key_warnings
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers.writer import Conversion, write_gguf

logger = logging.getLogger(__name__)


def is_block_drafter(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint is a supported block drafter, or a full model that includes one."""
    return checkpoint.config.architecture in qwen3.CONFIG_ARCHITECTURES or holds_dspark(checkpoint.config)


def plan_block(
    checkpoint: Checkpoint, target: TargetFacts | None, overrides: Overrides = NO_OVERRIDES
) -> Conversion:
    """Checks the drafter, and returns the plan of its GGUF.

    With no `target` it checks all that it can, but the plan is incomplete and must not be written.
    """
    config = checkpoint.config.overlaid("text_config")
    for warning in unknown_key_warnings(config, known_keys(config)):
        logger.warning("%s", warning)
    return (deepseek.plan_deepseek if holds_dspark(checkpoint.config) else qwen3.plan_qwen3)(
        checkpoint, target, overrides
    )


def convert_block(
    checkpoint: Checkpoint, target: TargetFacts, output: Path, outtype: str, overrides: Overrides,
    target_source: Source | None = None,
) -> None:  # fmt: skip
    """Writes a block drafter's checkpoint as a GGUF, and logs how its taps were interpreted.

    Only a drafter that patches the target's embedding needs `target_source`, to read that.
    """
    conversion = plan_block(checkpoint, target, overrides)
    if checkpoint.has(MASK_FILE):
        if target_source is None:
            raise Eagle3Error(f"{checkpoint.argument} has a {MASK_FILE}, so use convert_drafter for it.")
        conversion = with_mask_embedding(conversion, checkpoint, target_source)
    taps, rule = (conversion.settings[key].value for key in ("target_layers", "tap_rule"))
    logger.info("It taps the inputs of layers %s: %s.", taps, lossy_text(rule))
    if holds_dspark(checkpoint.config):
        conversion = deepseek.with_types(conversion, outtype)
    write_gguf(replace(conversion, name=checkpoint.name), output, outtype)
    if note := own_graph_note(bias_options([entry.name for entry in conversion.entries])):
        logger.warning("Stock llama-server cannot run this drafter. Its graph is %s.", note)
