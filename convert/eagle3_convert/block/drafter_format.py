"""Defines the block drafters' row of the table of drafter formats."""

from pathlib import Path

from eagle3_convert.block.conversion import convert_block, is_block_drafter
from eagle3_convert.block.description import describe_block_checkpoint, describe_block_gguf
from eagle3_convert.block.facts import BLOCK_ARCHITECTURE, BlockFacts
from eagle3_convert.drafters.changes import common_changes
from eagle3_convert.drafters.drafter_format import DrafterFormat
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers import metadata


def _convert(
    checkpoint: Checkpoint, target: Source, output: Path, outtype: str, overrides: Overrides
) -> None:
    convert_block(checkpoint, TargetFacts.read(target), output, outtype, overrides, target)


def _rewired_metadata(header: GgufHeader, overrides: Overrides) -> Metadata:
    overrides.refuse_norms(header.name)
    changes = common_changes(header, overrides, len(BlockFacts.read(header).taps))
    if overrides.taps is not None:
        changes["target_layers"] = metadata.integers(overrides.taps)
    return header.metadata | {f"dflash.{key}": value for key, value in changes.items()}


def _spec_type(header: GgufHeader, target_architecture: str) -> str | None:
    facts, layers = BlockFacts.read(header), header.get("dflash.target_block_count")
    return None if facts.trouble_in_llama_server(target_architecture, layers) else facts.spec_type


BLOCK_FORMAT = DrafterFormat(
    architecture=BLOCK_ARCHITECTURE,
    recognises=is_block_drafter,
    convert=_convert,
    describe_checkpoint=describe_block_checkpoint,
    describe_gguf=describe_block_gguf,
    rewired_metadata=_rewired_metadata,
    norm_switches=lambda _: {},
    spec_type=_spec_type,
    warn_of_cpu_operations=lambda _: None,
)
