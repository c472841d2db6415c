"""Reads the config of a block drafter whose layers are Qwen3's, or nearly."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_convert.block.common import REMEDY
from eagle3_convert.block.facts import DFLASH, DFLASH2, DSPARK, LILICORR
from eagle3_convert.block.other_layers import Gemma4Layers, MiniMaxLayers
from eagle3_convert.block.qwen3_layers import Qwen3Layers
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.transformer.layer import refuse_settings


@dataclass(frozen=True)
class Family:
    """What the class name in a config says about a drafter."""

    method: str
    layers: type[Qwen3Layers] = Qwen3Layers
    other_names: dict[str, str] = field(default_factory=dict)  # the usual name of a tensor, by its name here
    states_vocabulary: bool = True


_MUSE_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
FAMILIES = {
    "DFlashDraftModel": Family(DFLASH),
    "DFlashSpeculator": Family(DFLASH),
    "MuseGlimmerAssistantModel": Family(DFLASH, other_names=_MUSE_NAMES, states_vocabulary=False),
    "DFlash2DraftModel": Family(DFLASH2),
    "LiLiCorrDraftModel": Family(LILICORR),
    "Qwen3DSparkModel": Family(DSPARK),
    "DSparkDraftModel": Family(DSPARK),
    "DSparkSpeculator": Family(DSPARK),
    "Lfm2DSparkDraftModel": Family(DSPARK),
    "LingDSparkModel": Family(DSPARK),
    "Gemma4DSparkModel": Family(DSPARK, Gemma4Layers),
    "DSparkMiniMaxDraftModel": Family(DSPARK, MiniMaxLayers),
}

_SECTIONS = ("text_config", "transformer_layer_config", "dspark_config", "dflash_config")
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "markov_head_type": ("vanilla",),
    "context_source": ("target_layers",),
}


def read_config(checkpoint: Checkpoint, family: Family, target: TargetFacts | None) -> CheckpointConfig:
    """Returns the config, overridden by its nested sections. It refuses what the config alone rules out."""
    origin = f"The config.json of the {family.method} drafter {checkpoint.argument}"
    config = CheckpointConfig({"block_size": 16}, origin).with_values(checkpoint.config)
    for section in _SECTIONS:
        config = config.overlaid(section)
    refuse_settings(config, _NEUTRAL_VALUES, REMEDY)
    if family.states_vocabulary or config.get("vocab_size") is not None:
        return config
    if target is None:
        raise Eagle3Error(f"{config.describe('vocab_size')}, so it must come from the target. Give --target.")
    return config.with_values(CheckpointConfig({"vocab_size": len(target.tokens)}, origin))
