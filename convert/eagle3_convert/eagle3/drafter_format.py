"""Defines the EAGLE-3 row of the table of drafter formats."""

from dataclasses import replace

from eagle3_convert.drafters.changes import common_changes
from eagle3_convert.drafters.drafter_format import DrafterFormat
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.eagle3.conversion import convert_eagle3
from eagle3_convert.eagle3.description import describe_eagle3_checkpoint, describe_eagle3_gguf
from eagle3_convert.eagle3.dialects import DIALECTS
from eagle3_convert.eagle3.wiring import EAGLE3_ARCHITECTURE, Wiring
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.facts import lacks_taps
from eagle3_convert.writers import metadata


def _recognises(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.config.architecture in dialect.architectures for dialect in DIALECTS)


def _rewired_metadata(header: GgufHeader, overrides: Overrides) -> Metadata:
    wiring = Wiring.read(header)
    changes = common_changes(header, overrides, len(wiring.taps))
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


def _norm_switches(header: GgufHeader) -> dict[str, bool]:
    return {
        "norm_before_residual": header.get("eagle3.norm_before_residual", False),
        "norm_output": Wiring.read(header).norm_output,
    }


def _spec_type(header: GgufHeader, target_architecture: str) -> str | None:
    return None if Wiring.read(header).host_steps or lacks_taps(target_architecture) else "draft-eagle3"


EAGLE3_FORMAT = DrafterFormat(
    architecture=EAGLE3_ARCHITECTURE,
    recognises=_recognises,
    convert=convert_eagle3,
    describe_checkpoint=describe_eagle3_checkpoint,
    describe_gguf=describe_eagle3_gguf,
    rewired_metadata=_rewired_metadata,
    norm_switches=_norm_switches,
    spec_type=_spec_type,
    warn_of_cpu_operations=lambda header: Wiring.read(header).warn_of_host_steps(),
)
