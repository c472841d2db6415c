"""Checks on an EAGLE-3 drafter's header, for the mistakes that would make llama.cpp abort."""

from pathlib import Path

from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.header_checks import check_borrowing, check_drafter_tensors
from eagle3_gguf.llama.preflight import require


def check_eagle3_file(header: GgufHeader, path: Path) -> None:
    """Refuses an `eagle3` file that llama.cpp could not run with any target."""
    require(
        header.count("block_count") == 1, header, "an EAGLE-3 drafter has exactly one layer (block_count)"
    )
    require(header.get("eagle3.attention.causal", True) is True, header, "its attention is not causal")
    if Wiring.read(header).norm_output:
        require(header.get("split.count", 1) in (0, 1), header, "a drafter with norm_output must be one file")
    check_drafter_tensors(header, path)


def eagle3_taps(header: GgufHeader) -> list[int]:
    return list(Wiring.read(header).taps)


def check_eagle3_target(facts: TargetFacts, drafter: GgufHeader) -> None:
    """Refuses a target that the drafter was not made for."""
    wiring = Wiring.read(drafter)
    facts.check_made_for(drafter, width=wiring.target_width, taps=list(wiring.taps))


def check_eagle3_pair(target: GgufHeader, drafter: GgufHeader) -> None:
    """Refuses a target that does not fit this EAGLE-3 drafter, or lacks a tensor that it borrows."""
    check_eagle3_target(TargetFacts.from_header(target), drafter)
    check_borrowing(target, drafter)
