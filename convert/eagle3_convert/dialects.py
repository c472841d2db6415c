"""How each trainer lays out an EAGLE-3 checkpoint. A new trainer is a new row."""

import logging
from dataclasses import dataclass
from typing import Any

from eagle3_convert.config import Config
from eagle3_convert.errors import Eagle3Error

TAP_COUNT = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialect:
    name: str
    architectures: tuple[str, ...]
    layer_prefix: str
    # Where the config lists the tapped layers, and what turns one of its ids into a layer's input.
    tap_key: str | None = None
    tap_shift: int = 0
    trains_at_default_rope_base: bool = False  # whatever its config says


_NESTED_TAPS = "eagle_config.eagle_aux_hidden_state_layer_ids"
_TOP_LEVEL_TAPS = "eagle_aux_hidden_state_layer_ids"
_ANGELSLIM_TAPS = "aux_hidden_states_layer_ids"
_TAP_KEYS = (_NESTED_TAPS, _TOP_LEVEL_TAPS, _ANGELSLIM_TAPS, "target_layer_ids")

DIALECTS = (
    Dialect("SafeAILab", ("LlamaForCausalLM",), "midlayer.", trains_at_default_rope_base=True),
    Dialect("SpecForge", ("LlamaForCausalLMEagle3",), "midlayer.", _NESTED_TAPS, tap_shift=1),
    Dialect(
        "AngelSlim",
        ("Eagle3LlamaForCausalLM",),
        "midlayer.",
        _ANGELSLIM_TAPS,
        tap_shift=1,
        trains_at_default_rope_base=True,
    ),
    Dialect("speculators", ("Eagle3Speculator", "Eagle3DraftModel"), "layers.0.", _TOP_LEVEL_TAPS),
)


def is_drafter(config: Config) -> bool:
    """Whether this is a drafter of any kind, supported or not, rather than a model that stands alone."""
    name = config.architecture.lower()
    return (
        any(mark in name for mark in ("eagle", "draft", "dflash", "dspark", "speculator"))
        or any(key in config.values for key in ("draft_vocab_size", "speculators_config", "eagle_config"))
        # SafeAILab's drafters call themselves Llama, and only their single layer gives them away.
        or (name == "llamaforcausallm" and config.get("num_hidden_layers") == 1)
    )


def find_dialect(config: Config) -> Dialect:
    for dialect in DIALECTS:
        if config.architecture in dialect.architectures:
            return dialect
    known = ", ".join(dialect.name for dialect in DIALECTS)
    raise Eagle3Error(
        f"{config.describe('architectures')}, which is not a known EAGLE-3 layout. "
        f"Use an EAGLE-3 drafter from one of: {known}."
    )


def named_target(config: Config) -> str | None:
    names = (
        config.section("speculators_config").section("verifier").get("name_or_path"),
        config.get("target_model_name_or_path"),
        config.get("base_model_name_or_path"),
    )
    return next((name for name in names if isinstance(name, str) and name), None)


def choose_taps(config: Config, dialect: Dialect, target_layers: int) -> list[int]:
    """The target layers whose inputs feed the drafter."""
    usual = [2, target_layers // 2, target_layers - 3]
    stated = Config(
        {key: ids for key in _TAP_KEYS if (ids := _look_up(config, key)) is not None}, config.origin
    )
    if not stated.values:
        logger.info("Its config lists no taps, so assuming the usual ones: the inputs of layers %s", usual)
        return usual
    # The dialect's own key comes first.
    key, *others = sorted(stated.values, key=lambda key: key != dialect.tap_key)
    taps = _read_taps(stated, key, dialect)
    for other in others:
        if stated.get(other) not in (stated.get(key), taps):
            raise Eagle3Error(f"{stated.describe(other)}, which contradicts {key}. Remove the wrong one.")
    logger.info("It taps the inputs of layers %s, by %s", taps, key)
    if any(taps == [tap + shift for tap in usual] for shift in (-1, 1)):
        logger.warning(
            "These taps are one off the usual %s. If acceptance is poor, %s counts layers another way than "
            "%s does: shift its numbers and convert again.", usual, key, dialect.name,
        )  # fmt: skip
    return taps


def _read_taps(stated: Config, key: str, dialect: Dialect) -> list[int]:
    ids = stated.get(key)
    if not isinstance(ids, list) or len(ids) != TAP_COUNT or any(type(id) is not int for id in ids):
        raise stated.invalid(key, f"a list of {TAP_COUNT} layer numbers")
    if key == dialect.tap_key:
        return [id + dialect.tap_shift for id in ids]
    # Another tool wrote this key. Every trainer's first tap is input 2, which shows how that tool counts.
    if ids[0] in (1, 2):
        return [id + 2 - ids[0] for id in ids]
    raise Eagle3Error(
        f"{stated.describe(key)}, but {dialect.name} does not use that key, so the numbers could mean layer "
        f"inputs or outputs. List the layers' outputs under {_NESTED_TAPS} in a SpecForge config."
    )


def _look_up(config: Config, dotted_key: str) -> Any:
    section, _, key = dotted_key.rpartition(".")
    return (config.section(section) if section else config).get(key)
