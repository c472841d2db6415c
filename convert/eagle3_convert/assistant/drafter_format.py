"""Defines the assistants' row of the table of drafter formats, with `inspect`'s reports on them."""

from eagle3_convert.assistant.conversion import (
    convert_assistant,
    is_assistant,
    plan_assistant,
    refuse_overrides,
)
from eagle3_convert.assistant.facts import ASSISTANT_ARCHITECTURE, check_assistant_target
from eagle3_convert.drafters.drafter_format import DrafterFormat
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.reports import Report, checkpoint_size_report, refusal_report
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.facts import TargetFacts, header_tokens

SPEC_TYPE = "draft-mtp"  # llama-server drives an assistant as it does an MTP head.


def _describe(header: GgufHeader, vocabulary: int) -> Report:
    return {
        "method": "Gemma 4 assistant",
        "drafter_layers": header.count("block_count"),
        "sliding_window": header.count("attention.sliding_window"),
        "hidden_size": header.count("embedding_length"),
        "target_hidden_size": header.count("embedding_length_out"),
        "vocabulary": vocabulary,
        "borrows": ["embedding", "KV cache"],
        "runs_in_llama_server": True,
        "llama_server": f"runs it with --spec-type {SPEC_TYPE}",
    }


def _describe_gguf(header: GgufHeader, target: TargetFacts | None) -> Report:
    if target:
        check_assistant_target(target, header)
    return _describe(header, len(header_tokens(header)))


def _describe_checkpoint(checkpoint: Checkpoint, target: TargetFacts | None) -> Report:
    report: Report = {"architecture": checkpoint.config.architecture}
    try:
        header = plan_assistant(checkpoint, target).header()
    except Eagle3Error as error:
        return report | refusal_report(error)
    vocabulary = header.tensors["token_embd.weight"].shape[0]
    return report | checkpoint_size_report(checkpoint) | _describe(header, vocabulary) | {"converts": True}


def _rewired_metadata(header: GgufHeader, overrides: Overrides) -> Metadata:
    refuse_overrides(overrides, header.name)
    return header.metadata


ASSISTANT_FORMAT = DrafterFormat(
    architecture=ASSISTANT_ARCHITECTURE,
    recognises=is_assistant,
    convert=convert_assistant,
    describe_checkpoint=_describe_checkpoint,
    describe_gguf=_describe_gguf,
    rewired_metadata=_rewired_metadata,
    norm_switches=lambda _: {},
    spec_type=lambda *_: SPEC_TYPE,
    warn_of_cpu_operations=lambda _: None,
)
