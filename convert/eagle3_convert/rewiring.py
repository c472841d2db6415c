"""Copies a drafter's GGUF with other settings. Its tensors stay as they are."""

from dataclasses import replace
from pathlib import Path

from eagle3_convert.block.facts import BlockFacts
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.taps import GIVEN
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.targets.facts import DRAFTER_ARCHITECTURES
from eagle3_convert.writers import metadata
from eagle3_convert.writers.copying import Encoded, write_encoded


def can_change_rope_base(header: GgufHeader) -> bool:
    return "rope_freqs.weight" not in header.tensors  # which was computed from the old one


def _common_changes(header: GgufHeader, overrides: Overrides, tap_count: int) -> Metadata:
    changes = {}
    if (taps := overrides.taps) is not None:
        layers = header.count("target_block_count", max(taps) + 1)
        if len(taps) != tap_count or max(taps) > layers:
            raise Eagle3Error(f"{header.name} takes {tap_count} taps, each at most {layers}. Correct --taps.")
        changes["tap_rule"] = metadata.text(GIVEN)
    if overrides.rope_base is not None:
        if not can_change_rope_base(header):
            raise Eagle3Error(
                f"{header.name} has scaled RoPE, so --rope-base needs its checkpoint. Convert that."
            )
        changes["rope.freq_base"] = metadata.number(overrides.rope_base)
    return changes


def _block_settings(header: GgufHeader, overrides: Overrides) -> Metadata:
    overrides.refuse_norms(header.name)
    changes = _common_changes(header, overrides, len(BlockFacts.read(header).taps))
    if overrides.taps is not None:
        changes["target_layers"] = metadata.integers(overrides.taps)
    return header.metadata | {f"dflash.{key}": value for key, value in changes.items()}


def _eagle3_settings(header: GgufHeader, overrides: Overrides) -> Metadata:
    wiring = Wiring.read(header)
    changes = _common_changes(header, overrides, len(wiring.taps))
    if overrides.taps is not None:
        taps, layers = tuple(overrides.taps), header.get("eagle3.target_block_count")
        has_changed = (layers in taps) != (layers in wiring.taps)
        wiring = replace(wiring, taps=taps, last_tap=layers in taps if has_changed else wiring.last_tap)
    if overrides.norm_output is not None:
        wiring = replace(wiring, norm_output=overrides.norm_output)
    if overrides.norm_before_residual is not None:
        changes["norm_before_residual"] = metadata.flag(overrides.norm_before_residual)
    kept = {key: value for key, value in header.metadata.items() if not key.startswith("eagle3.host.")}
    return kept | {f"eagle3.{key}": value for key, value in (wiring.metadata() | changes).items()}


def rewire(source: Path, output: Path, overrides: Overrides) -> None:
    original = GgufRows(source)
    header = original.header
    if header.architecture not in DRAFTER_ARCHITECTURES or header.get("split.count", 1) not in (0, 1):
        raise Eagle3Error(
            f"{source} is not an EAGLE-3 or block drafter in one file. Give one, or its checkpoint."
        )
    tensors = sorted(header.tensors.items(), key=lambda item: item[1].offset)
    if not tensors or any(tensor.end == tensor.offset for _, tensor in tensors):
        raise Eagle3Error(
            f"{source} has tensors that are empty or of an unknown type. Convert its checkpoint."
        )
    copies = {name: Encoded.copied(original, name) for name, _ in tensors}
    settings = _eagle3_settings if header.architecture == "eagle3" else _block_settings
    write_encoded(output, header.architecture, settings(header, overrides), copies)
