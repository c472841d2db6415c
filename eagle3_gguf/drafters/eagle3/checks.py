"""Checks on an EAGLE-3 drafter's header, for the mistakes that would make llama.cpp or ggml abort."""

from pathlib import Path

from eagle3_convert.eagle3.dialects import TAP_COUNT
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.header_checks import check_borrowing, check_drafter_tensors
from eagle3_gguf.graph.settings import LayerSettings, Shapes, UnsupportedFileError
from eagle3_gguf.llama.preflight import require


def check_eagle3_file(header: GgufHeader, path: Path) -> None:
    """Refuses an `eagle3` file that llama.cpp could not run with any target."""
    require(
        header.count("block_count") == 1, header, "an EAGLE-3 drafter has exactly one layer (block_count)"
    )
    require(not Wiring.read(header).layer_options, header, "it needs eagle3-gguf's own graph")
    check_for_any_graph(header, path)


def check_for_any_graph(header: GgufHeader, path: Path) -> None:
    require(header.get("eagle3.attention.causal", True) is True, header, "its attention is not causal")
    if Wiring.read(header).norm_output:
        require(header.get("split.count", 1) in (0, 1), header, "a drafter with norm_output must be one file")
    check_drafter_tensors(header, path)


def own_graph_settings(header: GgufHeader) -> LayerSettings:
    """Returns the settings for our own graph, or raises `UnsupportedFileError`."""
    wiring = Wiring.read(header)
    settings = LayerSettings.read(
        header, sliding_window=wiring.sliding_window, rotates_halves=bool(wiring.layer_options)
    )
    if len(settings.windows) > 1 and "layers" not in wiring.layer_options:
        raise UnsupportedFileError("it does not say how its layers are joined")
    width, columns = settings.width, TAP_COUNT * wiring.graph_width
    required: Shapes = {"fc.weight": (width, columns)}
    required |= {"enc.output_norm.weight": (columns,)} if header.get("eagle3.norm_before_fc") else {}
    optional: Shapes = {}
    for index in range(len(settings.windows)):
        state_norm = f"blk.{index}.attn_norm_2.weight"
        reads_embedding = index == 0 or state_norm in header.tensors
        needed, allowed = settings.layer_shapes(
            index, 2 * width if reads_embedding else width, has_head_norms="qk_norm" in wiring.layer_options
        )
        required |= needed | ({state_norm: (width,)} if reads_embedding else {})
        optional |= allowed if wiring.layer_options else {}
    settings.check_tensors(header, required, optional)
    return settings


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
