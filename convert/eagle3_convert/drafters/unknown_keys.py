"""Finds the settings in a drafter's own sections of its config that the converter does not know.

Trainers copy the target's settings to the top level, so there only keys that start with `dspark_` count.
"""

import json
from collections.abc import Collection

from eagle3_convert.readers.config import CheckpointConfig

OWN_SECTIONS = ("dflash_config", "dspark_config", "eagle_config", "transformer_layer_config")

# Every kind of drafter reads these settings of its layers, or goes by the tensors that they describe.
_LAYER_KEYS = """
    attention_bias draft_vocab_size head_dim hidden_act hidden_activation hidden_size intermediate_size
    layer_types max_position_embeddings mlp_bias model_type num_attention_heads num_hidden_layers
    num_key_value_heads partial_rotary_factor rms_norm_eps rope_parameters rope_scaling rope_theta rotary_dim
    rotary_pct sliding_window tie_word_embeddings use_qk_norm use_sliding_window vocab_size
"""
# These matter only to training, or to transformers' own bookkeeping.
_IRRELEVANT_KEYS = """
    _attn_implementation _attn_implementation_autoset _name_or_path architectures attention_dropout auto_map
    bos_token_id dtype eos_token_id initializer_range max_window_layers pad_token_id pretraining_tp
    torch_dtype transformers_version use_cache
"""
_COMMON_KEYS = frozenset((_LAYER_KEYS + _IRRELEVANT_KEYS).split())
_MAX_KEYS_SHOWN, _MAX_SETTING_LENGTH = 12, 80


def unknown_key_warnings(
    config: CheckpointConfig, known: Collection[str], own_sections: Collection[str] = OWN_SECTIONS
) -> list[str]:
    """Returns a warning for each of the drafter's own sections that sets keys which we do not know.

    `config` is the whole config.json. `known` holds the keys that the caller reads, or knows to be harmless.
    """
    warnings = []
    sections = {name: config.section(name).values for name in own_sections}
    prefixed = [key for key in config.values if key.startswith("dspark_") and key not in OWN_SECTIONS]
    sections["config.json"] = {key: config.values[key] for key in prefixed}
    for name, values in sections.items():
        unknown = [
            json.dumps({key: value})[1:-1][:_MAX_SETTING_LENGTH]
            for key, value in values.items()
            if value is not None and key not in _COMMON_KEYS and key not in known
        ]
        if len(unknown) > _MAX_KEYS_SHOWN:
            unknown[_MAX_KEYS_SHOWN:] = [f"and {len(unknown) - _MAX_KEYS_SHOWN} more"]
        if unknown:
            warnings.append(
                f"Its {name} has settings that the converter does not know, and so ignores: "
                f"{', '.join(unknown)}. If one changes the arithmetic, fewer drafts are accepted. "
                "`eagle3-gguf check` measures that."
            )
    return warnings
