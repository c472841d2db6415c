"""Describes a checkpoint or a GGUF, without llama.cpp."""

from eagle3_convert.drafters.detection import holds_dspark
from eagle3_convert.drafters.reports import Report, checkpoint_size_report, size_report
from eagle3_convert.formats import DRAFTER_FORMATS, format_of_checkpoint
from eagle3_convert.readers.gguf_header import TYPE_NAMES, GgufHeader
from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, locate
from eagle3_convert.roles import check_roles, holds_a_drafter, names_a_drafter
from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES, TargetFacts, header_tokens
from eagle3_convert.targets.families import text_config
from eagle3_convert.targets.mtp import head_prefix, is_only_a_head


def inspect(source: ModelArgument, target: ModelArgument | None = None) -> Report:
    """Returns a report on a drafter or a target.

    A `target` is checked against the drafter, and decides any taps that depend on its number of layers.
    """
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
        is_same = facts.first_different_token(TargetFacts.read(found)) is None
        report["role"] = "draft model" if is_same else "draft model with another vocabulary"
    if isinstance(found, Gguf):
        return report | _describe_gguf(found.header, facts)
    if not holds_a_drafter(found):
        return report | _describe_target_checkpoint(found)
    if holds_dspark(found.config):
        report |= _describe_target_checkpoint(found, with_size=False) | {"role": "target and drafter"}
    return report | format_of_checkpoint(found).describe_checkpoint(found, facts)


def _describe_gguf(header: GgufHeader, target: TargetFacts | None) -> Report:
    tensors, vocabulary = header.tensors, len(header_tokens(header))
    listed = ((name, each.shape, TYPE_NAMES.get(each.type, "unknown")) for name, each in tensors.items())
    report = {"architecture": header.architecture} | size_report(
        listed, sum(each.end - each.offset for each in tensors.values())
    )
    if drafter_format := DRAFTER_FORMATS.get(header.architecture):
        return report | drafter_format.describe_gguf(header, target)
    if is_only_a_head(header):
        if target:
            target.check_head(header)
        return report | {
            "method": "MTP head",
            "hidden_size": header.count("embedding_length"),
            "vocabulary": vocabulary,
        }
    is_tapped = header.architecture in TAPPED_ARCHITECTURES
    return report | {
        "layers": header.count("block_count") - header.count("nextn_predict_layers", 0),
        "hidden_size": header.count("embedding_length"),
        "vocabulary": vocabulary,
        "has_mtp_head": head_prefix(header) is not None,
        "has_chat_template": bool(header.text("tokenizer.chat_template")),
        "llama_server": f"has {'' if is_tapped else 'no '}taps for it, which its EAGLE-3 mode needs",
    }


def _describe_target_checkpoint(checkpoint: Checkpoint, *, with_size: bool = True) -> Report:
    config = text_config(checkpoint.config)
    report = {
        "architecture": checkpoint.config.architecture,
        "layers": config.count("num_hidden_layers"),
        "hidden_size": config.count("hidden_size"),
        "vocabulary": config.count("vocab_size"),
    }
    # A target on the hub is too large to fetch for its size alone.
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in checkpoint.local_files())
    return report | (checkpoint_size_report(checkpoint) if has_weights and with_size else {})
