"""Describes a checkpoint or a GGUF, without llama.cpp."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.block.conversion import is_block_drafter
from eagle3_convert.block.description import describe_checkpoint, describe_gguf
from eagle3_convert.drafter import plan_eagle3
from eagle3_convert.drafters.reports import Report, borrowed_parts, plain_value, size_report
from eagle3_convert.drafters.taps import read_taps
from eagle3_convert.eagle3.checkpoint import DrafterCheckpoint
from eagle3_convert.eagle3.config_warnings import config_warnings, hint
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.dialects import find_dialect, holds_dspark, named_target
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, locate
from eagle3_convert.readers.weights import open_weights
from eagle3_convert.targets.facts import (
    TAPPED_ARCHITECTURES,
    TargetFacts,
    check_roles,
    header_tokens,
    holds_a_drafter,
    lacks_taps,
    names_a_drafter,
)
from eagle3_convert.targets.mtp import head_prefix, is_only_a_head
from eagle3_convert.transformer.rope import DEFAULT_BASE

_TYPE_NAMES = {int(kind): kind.name for kind in TensorType}


def inspect(source: ModelArgument, target: ModelArgument | None = None) -> Report:
    """A `target` settles the taps that depend on its depth, and is checked against the drafter."""
    found, paired = locate(source, drafter=True), None if target is None else locate(target)
    if paired:
        check_roles(paired, found, "--target", "SOURCE", any_model=True)
    facts = TargetFacts.read(paired) if paired else None
    report = {
        "name": found.argument,
        "format": "GGUF" if isinstance(found, Gguf) else "checkpoint",
        "role": "drafter" if names_a_drafter(found) else "target",
    }
    if facts and not holds_a_drafter(found):
        facts.check_same_words(TargetFacts.read(found))
        report["role"] = "draft model"
    if isinstance(found, Gguf):
        return report | _gguf(found.header, facts)
    if holds_dspark(found.config):
        return (
            report
            | _target_checkpoint(found, with_size=False)
            | {"role": "target and drafter"}
            | describe_checkpoint(found, facts)
        )
    if is_block_drafter(found):
        return report | describe_checkpoint(found, facts)
    return report | (
        _drafter_checkpoint(found, facts) if names_a_drafter(found) else _target_checkpoint(found)
    )


def _drafter(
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
        "host_steps": wiring.host_steps,
        "runs_in_llama_server": trouble is None,
        "llama_server": trouble or "runs it, with a target that it has taps for",
    }


def _gguf(header: GgufHeader, target: TargetFacts | None) -> Report:
    tensors, vocabulary = header.tensors, len(header_tokens(header))
    listed = ((name, each.shape, _TYPE_NAMES.get(each.type, "unknown")) for name, each in tensors.items())
    report = {"architecture": header.architecture} | size_report(
        listed, sum(each.end - each.offset for each in tensors.values())
    )
    if header.architecture == "dflash":
        return report | describe_gguf(header, target)
    if is_only_a_head(header):
        if target:
            target.check_head(header)
        return report | {
            "method": "MTP head",
            "hidden_size": header.count("embedding_length"),
            "vocabulary": vocabulary,
        }
    if header.architecture != "eagle3":
        is_tapped = header.architecture in TAPPED_ARCHITECTURES
        return report | {
            "layers": header.count("block_count") - header.count("nextn_predict_layers", 0),
            "hidden_size": header.count("embedding_length"),
            "vocabulary": vocabulary,
            "has_mtp_head": head_prefix(header) is not None,
            "has_chat_template": bool(header.text("tokenizer.chat_template")),
            "llama_server": f"has {'' if is_tapped else 'no '}taps for it, which its EAGLE-3 mode needs",
        }
    wiring, head = Wiring.read(header), tensors.get("output.weight")
    if target:
        wiring = replace(
            wiring, last_tap=Wiring.misreads_last_tap(wiring.taps, target.layers, target.architecture)
        )
        target.check_fit(
            header.name, width=wiring.target_width, vocabulary_size=vocabulary, taps=list(wiring.taps)
        )
    settings = {key.removeprefix("eagle3."): value for key, value in header.metadata.items()}
    return report | _drafter(
        settings, wiring, tensors, vocabulary, head.shape[0] if head and head.shape else vocabulary, target
    )


def _checkpoint_size(checkpoint: Checkpoint) -> Report:
    weights = open_weights(checkpoint)
    return size_report(
        ((name, each.shape, each.type) for name, each in weights.items()),
        sum(each.bytes for each in weights.values()),
    )


def _drafter_checkpoint(checkpoint: Checkpoint, target: TargetFacts | None) -> Report:
    config = checkpoint.config
    report: Report = {"architecture": config.architecture, "named_target": named_target(config)}
    try:
        report["dialect"] = find_dialect(config).name
        drafter = DrafterCheckpoint.read(checkpoint)
        report |= {"dialect": drafter.dialect.name, **_checkpoint_size(checkpoint)}
        taps = read_taps(config, drafter.dialect, target.layers if target else None)
        conversion, wiring = plan_eagle3(drafter, taps, target)
    except Eagle3Error as error:
        return report | {"converts": False, "problem": str(error), "runs_in_llama_server": False}
    shapes = {entry.name: entry.shape for entry in conversion.entries}
    vocabulary = conversion.settings["vocab_size"].value
    report |= _drafter(
        conversion.settings, wiring, shapes, vocabulary, shapes.get("output.weight", [vocabulary])[0], target
    )
    advice = [*config_warnings(drafter, taps), *filter(None, [hint(drafter)])]
    return report | {"taps": list(taps.layers) or None, "converts": True, "doubts": advice}


def _target_checkpoint(checkpoint: Checkpoint, *, with_size: bool = True) -> Report:
    config = checkpoint.config.overlaid("text_config")
    report = {
        "architecture": checkpoint.config.architecture,
        "layers": config.count("num_hidden_layers"),
        "hidden_size": config.count("hidden_size"),
        "vocabulary": config.count("vocab_size"),
    }
    # A target on the hub is too large to fetch for its size alone.
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in checkpoint.local_files())
    return report | (_checkpoint_size(checkpoint) if has_weights and with_size else {})
