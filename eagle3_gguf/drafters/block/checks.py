"""Checks on a block drafter's header, for the mistakes that llama.cpp answers by aborting the process."""

from pathlib import Path

from eagle3_convert.block.deepseek_settings import MAX_EXPERTS
from eagle3_convert.block.facts import MISTRAL, QWEN3, STREAM_COPIES, BlockFacts
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.block.lattice_checks import check_lattice
from eagle3_gguf.drafters.header_checks import check_borrowing, check_drafter_tensors
from eagle3_gguf.llama.preflight import require

_MAX_SINKHORN_ITERATIONS = 256  # Published drafters take 20.


def check_block_file(header: GgufHeader, path: Path) -> None:
    """Refuses a `dflash` file that llama.cpp could not run with any target."""
    facts = BlockFacts.read(header)
    check_drafter_tensors(header, path, has_experts=facts.is_deepseek, is_latent=facts.backbone == MISTRAL)
    _check_parts(header, facts)
    if facts.is_deepseek:
        _check_deepseek(header)
    elif facts.backbone == MISTRAL:
        _check_mistral(header, facts)
    elif facts.sliding_window:
        pattern = header.get("dflash.attention.sliding_window_pattern")
        fits = isinstance(pattern, list) and len(pattern) == header.count("block_count") and any(pattern)
        require(fits, header, "its sliding_window_pattern does not say which layers have the window")
    rotating = header.get("dflash.attention.rope_pattern", True)
    require(
        any(rotating if isinstance(rotating, list) else [rotating]), header, "none of its layers has RoPE"
    )
    sections = header.get("dflash.rope.dimension_sections", [0])
    usable = isinstance(sections, list) and all(type(each) is int for each in sections)
    require(usable and not any(sections[1:]), header, "its mRoPE has sections besides the temporal one")
    if sections and sections[0]:
        rotated = header.count("attention.key_length", 0)
        require(
            0 < sections[0] <= rotated and facts.backbone == QWEN3, header, "its RoPE section does not fit"
        )


def _check_parts(header: GgufHeader, facts: BlockFacts) -> None:
    """Refuses parts that llama.cpp's graph has only for another backbone."""
    latent_sizes = (header.get(f"dflash.attention.{each}_length_mla") for each in ("key", "value"))
    for part, is_there, backbone in (
        ("a lattice", facts.lattice_method, QWEN3),
        ("a reduced head", "d2t" in header.tensors, QWEN3),
        ("a recurrent Markov head", "joint_proj.weight" in header.tensors, MISTRAL),
        ("latent attention", any(latent_sizes), MISTRAL),
    ):
        if is_there and facts.backbone != backbone:
            raise Eagle3Error(
                f"{header.name} is a variant that is not supported: it has {part} and {facts.backbone}'s "
                f"layers, and llama.cpp has that only with {backbone}'s. Use another drafter."
            )
    if facts.lattice_method:
        check_lattice(header, facts)


def _check_mistral(header: GgufHeader, facts: BlockFacts) -> None:
    keys, values, rank = (
        header.count(f"attention.{key}", 0) for key in ("key_length_mla", "value_length_mla", "kv_lora_rank")
    )
    rotated = header.count("rope.dimension_count")
    for holds, problem in (
        (header.count("attention.head_count_kv") == 1, "it does not have exactly one KV head"),
        (0 < rank == header.count("attention.value_length"), "its value_length is not its kv_lora_rank"),
        (keys > rotated and values > 0, "its key_length_mla or value_length_mla is too small"),
        (facts.sliding_window > 0, "it has no sliding window"),
        (facts.block_size > 1, "its block_size leaves no room for a mask"),
    ):
        require(holds, header, problem)


def _check_deepseek(header: GgufHeader) -> None:
    count = header.count
    groups, experts = count("attention.output_group_count"), count("expert_count")
    for holds, problem in (
        (
            count("hyper_connection.count") == STREAM_COPIES,
            f"it does not have {STREAM_COPIES} hyper-connections",
        ),
        (
            0 < count("hyper_connection.sinkhorn_iterations") <= _MAX_SINKHORN_ITERATIONS,
            f"it does not have 1 to {_MAX_SINKHORN_ITERATIONS} Sinkhorn iterations",
        ),
        (count("attention.sliding_window") > 0, "it has no sliding window"),
        (count("attention.head_count_kv") == 1, "it does not have exactly one KV head"),
        (
            groups > 0 and count("attention.head_count") % groups == 0,
            "its heads don't divide into its groups",
        ),
        (0 < count("expert_used_count") <= experts <= MAX_EXPERTS, "its counts of experts are out of range"),
        (count("expert_group_count", 1) <= 1, "it has groups of experts"),
    ):
        require(holds, header, problem)


def check_block_target(facts: TargetFacts, drafter: GgufHeader) -> None:
    """Refuses a target that the drafter was not made for."""
    taps = list(BlockFacts.read(drafter).taps)
    facts.check_made_for(drafter, width=drafter.count("embedding_length"), taps=taps)


def check_block_pair(target: GgufHeader, drafter: GgufHeader) -> None:
    """Refuses a target that does not fit this block drafter, or lacks a tensor that it borrows."""
    check_block_target(TargetFacts.from_header(target), drafter)
    check_borrowing(target, drafter)
