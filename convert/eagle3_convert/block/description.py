"""Builds `inspect`'s report on a block drafter."""

from eagle3_convert.block.conversion import plan_block
from eagle3_convert.block.facts import BlockFacts
from eagle3_convert.drafters.detection import named_target
from eagle3_convert.drafters.layer_options import own_graph_note
from eagle3_convert.drafters.reports import Report, borrowed_parts, plain_value, refusal_report, size_report
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import ENCODED
from eagle3_convert.targets.facts import TargetFacts, header_tokens
from eagle3_convert.transformer.rope import DEFAULT_BASE
from eagle3_convert.writers.writer import Conversion, encoded_size


def describe_block_gguf(header: GgufHeader, target: TargetFacts | None) -> Report:
    """Reports on a GGUF, and refuses one that does not fit the `target`."""
    facts = BlockFacts.read(header)
    if target:
        target.check_made_for(header, width=header.count("embedding_length"), taps=list(facts.taps))
    return _describe(header, facts, len(header_tokens(header)), target)


def describe_block_checkpoint(checkpoint: Checkpoint, target: TargetFacts | None) -> Report:
    """Reports on a checkpoint. If it would not convert, the report says why."""
    report: Report = {
        "architecture": checkpoint.config.architecture,
        "named_target": named_target(checkpoint.config),
    }
    try:
        conversion = plan_block(checkpoint, target)
        header, vocabulary = conversion.header(), conversion.settings["vocab_size"].value
        facts = BlockFacts.read(header, vocabulary)
    except Eagle3Error as error:
        return report | refusal_report(error)
    return report | _size(conversion) | _describe(header, facts, vocabulary, target) | {"converts": True}


def _size(conversion: Conversion) -> Report:
    tensors, size = [], 0
    for entry in conversion.entries:
        weight = conversion.weights[entry.source]
        if weight.type == ENCODED and entry.type is not None:
            kind, size = entry.type.name, size + encoded_size(entry.shape, entry.type)
        else:
            kind, size = weight.type, size + weight.bytes
        tensors.append((entry.name, entry.shape, kind))
    return size_report(tensors, size)


def _describe(header: GgufHeader, facts: BlockFacts, vocabulary: int, target: TargetFacts | None) -> Report:
    head = header.tensors.get("output.weight")
    trouble = facts.trouble_in_llama_server(
        target.architecture if target else "", target.layers if target else None
    )
    heads = {"Markov": facts.has_markov_head, "confidence": facts.has_confidence_head}
    heads["lattice"] = facts.lattice_method is not None
    return {
        "method": facts.method,
        "backbone": facts.backbone,
        "drafter_layers": header.count("block_count"),
        "block_size": facts.block_size,
        "most_drafts": facts.most_drafts,
        "heads": [name for name, is_there in heads.items() if is_there],
        "mask_token": facts.mask_token,
        "sliding_window": facts.sliding_window or None,
        "taps": list(facts.taps),
        "tap_rule": plain_value(
            header.metadata, "dflash.tap_rule", "not recorded by the converter that wrote it"
        ),
        "hidden_size": header.count("embedding_length"),
        "target_layers": plain_value(header.metadata, "dflash.target_block_count"),
        "vocabulary": vocabulary,
        "draft_vocabulary": head.shape[0] if head and head.shape else vocabulary,
        "borrows": borrowed_parts(header.tensors),
        "rope_base": plain_value(header.metadata, "dflash.rope.freq_base", DEFAULT_BASE),
        **({"graph": note} if (note := own_graph_note(facts.layer_options)) else {}),
        "runs_in_llama_server": trouble is None,
        "llama_server": trouble or f"runs it with --spec-type {facts.spec_type}",
    }
