"""Warns of settings that trainers are known to write wrongly. Only `eagle3-gguf check` can tell if one is."""

from collections.abc import Iterator

from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.drafters.taps import GIVEN_RULE, Taps
from eagle3_convert.drafters.unknown_keys import unknown_key_warnings
from eagle3_convert.eagle3.checkpoint import INPUT_NORM, NEUTRAL_VALUES, Eagle3Checkpoint, tap_norm
from eagle3_convert.eagle3.dialects import TOP_LEVEL_TAPS
from eagle3_convert.transformer.rope import DEFAULT_BASE

_USUAL_FIRST_TAP = 2
# In a drafter's own sections, the converter reads these keys, or goes by the tensors that they describe.
_KNOWN_KEYS = (
    *NEUTRAL_VALUES, TOP_LEVEL_TAPS, "bias", "draft_window", "fc_norm", "norm_before_fc",
    "norm_before_residual", "norm_output", "target_hidden_size",
)  # fmt: skip


def config_warnings(drafter: Eagle3Checkpoint, taps: Taps, overrides: Overrides = NO_OVERRIDES) -> list[str]:
    """Returns a warning for each doubtful setting that the user has not overridden."""
    found = [*_norm_warnings(drafter, overrides), *_rope_warnings(drafter, overrides)]
    if taps.rule != GIVEN_RULE and taps.layers and abs(taps.layers[0] - _USUAL_FIRST_TAP) == 1:
        found.append(
            f"Its first tap is one off the usual {_USUAL_FIRST_TAP}, so its trainer may number the layers "
            "differently; see --taps."
        )
    return found


def unknown_settings(drafter: Eagle3Checkpoint) -> list[str]:
    """Returns a warning for each of the config's own sections that has keys which we do not know."""
    return unknown_key_warnings(drafter.config, _KNOWN_KEYS)


def rope_base_hint(drafter: Eagle3Checkpoint, overrides: Overrides = NO_OVERRIDES) -> str | None:
    """Returns advice on SpecForge's RoPE base, which applies to too many sound drafters to be a warning."""
    if (
        drafter.dialect.name == "SpecForge"
        and drafter.layer.rope.base != DEFAULT_BASE
        and not overrides.rope_base
    ):
        return (
            "SpecForge ignored rope_theta until November 2025. Convert older drafters with --rope-base 10000."
        )
    return None


def _norm_warnings(drafter: Eagle3Checkpoint, overrides: Overrides) -> Iterator[str]:
    config, dialect = drafter.config, drafter.dialect.name
    for flag, tensor in (("norm_before_fc", INPUT_NORM), ("fc_norm", tap_norm(0))):
        if config.get(flag) and tensor not in drafter.weights:
            yield f"Its config sets {flag}, but it has no {tensor}, so there is no such norm."
    if dialect == "SpecForge" and drafter.norm_output and overrides.norm_output is None:
        yield "Some SpecForge releases set norm_output but trained without it. Then use --no-norm-output."
    if overrides.norm_before_residual is None:
        if dialect == "speculators" and config.get("norm_before_residual") is None:
            yield "It does not state norm_before_residual. That is off here, and on in vLLM."
        if dialect == "ModelOpt" and drafter.norm_before_residual:
            yield "ModelOpt does not train with norm_before_residual, but one of its exporters sets it."


def _rope_warnings(drafter: Eagle3Checkpoint, overrides: Overrides) -> Iterator[str]:
    dialect, rope = drafter.dialect, drafter.layer.rope
    if dialect.trains_at_default_rope_base and rope.base != DEFAULT_BASE and not overrides.rope_base:
        yield (
            f"{dialect.name}'s trainer can ignore rope_theta. The config's {rope.base:g} is used; setting it "
            f"to {DEFAULT_BASE:g} with --rope-base may raise acceptance."
        )
    if rope.kind == "dynamic":
        yield f"Its dynamic RoPE is left out, which is exact up to {drafter.layer.context_length} tokens."
    if rope.rotated:
        yield "Its config asks for partial rotary. If that was only copied from the target, remove it there."
