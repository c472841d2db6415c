"""Builds `inspect`'s report on an EAGLE-3 drafter."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from eagle3_convert.drafters.detection import named_target
from eagle3_convert.drafters.layer_options import own_graph_note
from eagle3_convert.drafters.reports import (
    Report,
    borrowed_parts,
    checkpoint_size_report,
    plain_value,
    refusal_report,
)
from eagle3_convert.eagle3.checkpoint import Eagle3Checkpoint
from eagle3_convert.eagle3.config_warnings import config_warnings, rope_base_hint, unknown_settings
from eagle3_convert.eagle3.conversion import plan_eagle3
from eagle3_convert.eagle3.dialects import find_dialect
from eagle3_convert.eagle3.taps import read_taps
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.facts import TargetFacts, header_tokens, lacks_taps
from eagle3_convert.transformer.rope import DEFAULT_BASE
from eagle3_convert.writers.writer import Conversion


def describe_eagle3_gguf(header: GgufHeader, target: TargetFacts | None) -> Report:
    """Reports on a GGUF, and refuses one that does not fit the `target`."""
    tensors, vocabulary = header.tensors, len(header_tokens(header))
    wiring, head = Wiring.read(header), tensors.get("output.weight")
    if target:
        wiring = replace(
            wiring, last_tap=Wiring.misreads_last_tap(wiring.taps, target.layers, target.architecture)
        )
        target.check_fit(
            header.name, width=wiring.target_width, vocabulary_size=vocabulary, taps=list(wiring.taps)
        )
    settings = {key.removeprefix("eagle3."): value for key, value in header.metadata.items()}
    return _describe(
        settings, wiring, tensors, vocabulary, head.shape[0] if head and head.shape else vocabulary, target
    )


def describe_eagle3_checkpoint(checkpoint: Checkpoint, target: TargetFacts | None) -> Report:
    """Reports on a checkpoint. If it would not convert, the report says why."""
    config = checkpoint.config
    report: Report = {"architecture": config.architecture, "named_target": named_target(config)}
    try:
        report["dialect"] = find_dialect(config).name
        drafter = Eagle3Checkpoint.read(checkpoint)
        report |= {"dialect": drafter.dialect.name, **checkpoint_size_report(checkpoint)}
        taps = read_taps(config, drafter.dialect, target.layers if target else None)
        conversion, wiring = plan_eagle3(drafter, taps, target)
    except Eagle3Error as error:
        return report | refusal_report(error)
    report |= checkpoint_size_report(checkpoint, _true_shapes(drafter, conversion))
    shapes = {entry.name: entry.shape for entry in conversion.entries}
    vocabulary = conversion.settings["vocab_size"].value
    report |= _describe(
        conversion.settings, wiring, shapes, vocabulary, shapes.get("output.weight", [vocabulary])[0], target
    )
    advice = [
        *config_warnings(drafter, taps),
        *unknown_settings(drafter),
        *filter(None, [rope_base_hint(drafter)]),
    ]
    return report | {"taps": list(taps.layers) or None, "converts": True, "doubts": advice}


def _true_shapes(drafter: Eagle3Checkpoint, conversion: Conversion) -> dict[str, tuple[int, ...]]:
    """Returns each tensor's shape without padding: neither EXL3's, nor the zeros that the GGUF adds to fc."""
    planned = {entry.source: entry.shape for entry in conversion.entries}
    return {
        name: tuple(map(min, weight.shape, planned.get(name, weight.shape)))
        for name, weight in drafter.weights.items()
    }


def _describe(
    settings: Metadata,
    wiring: Wiring,
    tensors: Collection[str],
    vocabulary: int,
    head_rows: int,
    target: TargetFacts | None,
) -> Report:
    def setting(key: str, default: Any = None) -> Any:
        return plain_value(settings, key, default)

    trouble = wiring.trouble_in_llama_server()
    if target and lacks_taps(target.architecture):
        trouble = f"cannot run it, because it has no taps for {target.architecture}"
    return {
        "dialect": setting("dialect"),
        "taps": list(wiring.taps),
        "tap_rule": setting("tap_rule", "not recorded by the converter that wrote it"),
        "hidden_size": setting("embedding_length"),
        "target_hidden_size": wiring.target_width,
        "target_layers": setting("target_block_count"),
        "vocabulary": vocabulary,
        "draft_vocabulary": head_rows,
        "borrows": borrowed_parts(tensors),
        "rope_base": setting("rope.freq_base", DEFAULT_BASE),
        "norm_before_residual": setting("norm_before_residual", False),
        "norm_before_fc": setting("norm_before_fc", wiring.feature_norm == "all_taps"),
        "host_steps": [step for step in wiring.host_steps if step not in wiring.layer_options],
        **({"graph": note} if (note := own_graph_note(wiring.layer_options)) else {}),
        "runs_in_llama_server": trouble is None,
        "llama_server": trouble or "runs it, with a target that it has taps for",
    }
