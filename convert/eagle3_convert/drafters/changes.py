"""Applies the overrides that change the GGUF of every kind of drafter in the same way."""

from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.taps import GIVEN_RULE
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.writers import metadata


def can_change_rope_base(header: GgufHeader) -> bool:
    """Tells whether the base is only metadata. A rope_freqs tensor was computed from the old base."""
    return "rope_freqs.weight" not in header.tensors


def common_changes(header: GgufHeader, overrides: Overrides, tap_count: int) -> Metadata:
    """Checks --taps and --rope-base against a drafter's GGUF, and returns the metadata that they change.

    The keys lack the architecture's prefix. The caller stores the taps themselves.
    """
    changes = {}
    if (taps := overrides.taps) is not None:
        layers = header.count("target_block_count", max(taps) + 1)
        if len(taps) != tap_count or max(taps) > layers:
            raise Eagle3Error(f"{header.name} takes {tap_count} taps, each at most {layers}. Correct --taps.")
        changes["tap_rule"] = metadata.text(GIVEN_RULE)
    if overrides.rope_base is not None:
        if not can_change_rope_base(header):
            raise Eagle3Error(
                f"{header.name} has scaled RoPE, so --rope-base needs its checkpoint. Convert that."
            )
        changes["rope.freq_base"] = metadata.number(overrides.rope_base)
    return changes
