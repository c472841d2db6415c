"""Plans the conversion of the DSpark drafter inside a DeepSeek-V4 or V4.1 checkpoint.

The drafter's layers are called stages. Only the shards that hold them are read.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.block.common import BlockKeys, BlockSettings, markov_rank
from eagle3_convert.block.deepseek_settings import StageSettings
from eagle3_convert.block.deepseek_stacks import MatrixStack
from eagle3_convert.block.facts import BLOCK_ARCHITECTURE, MAX_MARKOV_BLOCK, STREAM_COPIES
from eagle3_convert.drafters.detection import DEEPSEEK_V41
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.exl3 import with_exl3_decoded
from eagle3_convert.readers.fp8 import dequantised
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import ENCODED, EXL3, FP8_TYPES, Weight, open_weights
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers.writer import OUTPUT_TYPES, Conversion

STAGE_PREFIX = "mtp."
MAX_STAGES = 16
_EXPERT_MATRICES = {"w1": "gate", "w2": "down", "w3": "up"}
_V41_SCALE_BLOCK = 32

logger = logging.getLogger(__name__)


def plan_deepseek(checkpoint: Checkpoint, target: TargetFacts | None, overrides: Overrides) -> Conversion:
    """Does the work of `plan_block` for a DeepSeek checkpoint."""
    name, config = checkpoint.argument, checkpoint.config.overlaid("text_config")
    stage = StageSettings.read(config, single_pass=checkpoint.config.architecture == DEEPSEEK_V41)
    keys = BlockKeys(
        "dspark_target_layer_ids",
        0 if stage.single_pass else 1,
        "dspark_block_size",
        "dspark_noise_token_id",
        MAX_MARKOV_BLOCK,
    )
    block = BlockSettings.read(config, keys, name, target, overrides)
    stage.metadata(1, None)  # This refuses a bad setting before the download.
    weights = _stage_weights(checkpoint, stage)
    stages = _count_stages(weights, name)

    entries = list(_root_entries(stage, block, weights, stages))
    stacks: list[MatrixStack] = []
    for index in range(stages):
        entries += _stage_entries(stage, index)
        stacks += _expert_stacks(stage, index)
    # exllamav3 stores each group's part of wo_a as a layer of its own.
    slices = [_output_slices(stage, entry) for entry in entries if _is_sliced(entry, weights)]
    whole = [entry for entry in entries if not _is_sliced(entry, weights)]
    parts = [entry for stack in (*slices, *stacks) for entry in stack.stored_entries(weights)]
    check_manifest([*whole, *parts], weights, name)
    weights |= {stack.key: stack.joined(weights, name) for stack in (*slices, *stacks)}
    for stack in stacks:
        kind = TensorType.MXFP4 if weights[stack.key].type == ENCODED else None
        entries.append(TensorEntry(stack.key, stack.key, (len(stack.names), *stack.shape), type=kind))
    settings = stage.metadata(stages, overrides.rope_base) | block.settings()
    return Conversion(name, BLOCK_ARCHITECTURE, settings, block.tokenizer(), entries, weights, {})


def with_types(conversion: Conversion, outtype: str) -> Conversion:
    """Returns the plan with each tensor's type chosen as llama.cpp's converter chooses it.

    That converter quantises only V4's FP8 matrices, to Q8_0. It does so even for f32, and this does not.
    It cannot read EXL3 matrices, which here become `outtype`.
    """
    single_pass = conversion.settings["hyper_connection.single_pass"].value
    exact = TensorType.F32 if outtype == "f32" else TensorType.BF16
    if outtype == "q4_0":
        for_fp8 = TensorType.Q4_0
    else:
        for_fp8 = exact if single_pass or outtype == "f32" else TensorType.Q8_0
    kept_as_f32 = ("ffn_gate_inp.weight", "conf_proj.weight") if single_pass else ()

    def typed(entry: TensorEntry) -> TensorEntry:
        stored = conversion.weights[entry.source].type
        if stored == "F32" or entry.name.endswith(kept_as_f32):
            return replace(entry, type=TensorType.F32)
        if stored == EXL3 or len(entry.shape) == 3:
            return replace(entry, type=OUTPUT_TYPES[outtype][0])
        return replace(entry, type=for_fp8 if stored in FP8_TYPES else exact)

    stored_types = {conversion.weights[entry.source].type for entry in conversion.entries}
    if ENCODED in stored_types:
        logger.info("Its experts stay MXFP4, and its FP8 matrices become %s.", for_fp8.name)
    return replace(
        conversion, entries=[typed(entry) if entry.type is None else entry for entry in conversion.entries]
    )


def _stage_weights(checkpoint: Checkpoint, stage: StageSettings) -> dict[str, Weight]:
    """Returns the stages' weights, with all but the MXFP4 experts decoded."""
    name, config = checkpoint.argument, stage.config
    stored = with_exl3_decoded(open_weights(checkpoint, STAGE_PREFIX), config, name)
    experts = {key: each for key, each in stored.items() if ".ffn.experts." in key}
    dense = {
        re.sub(r"\.scale$", ".weight_scale", key): each
        for key, each in stored.items()
        if key not in experts and not key.endswith(".bias_vl")  # That bias only routes images.
    }
    return experts | dequantised(dense, config, name, _V41_SCALE_BLOCK if stage.single_pass else None)


def _count_stages(weights: dict[str, Weight], name: str) -> int:
    numbers = {found[1] for key in weights if (found := re.match(r"mtp\.(\d+)\.", key))}
    if not 0 < len(numbers) <= MAX_STAGES:
        raise Eagle3Error(
            f"{name} has {len(numbers)} DSpark stages (mtp.* tensors), not 1 to {MAX_STAGES}. "
            "Use a release that includes the drafter."
        )
    return len(numbers)


def _expert_shape(config: CheckpointConfig, matrix: str, experts: int = 1) -> tuple[int, int]:
    width, inner = config.count("hidden_size"), experts * config.count("moe_intermediate_size")
    return (width, inner) if matrix == "w2" else (inner, width)


def _expert_stacks(stage: StageSettings, index: int) -> list[MatrixStack]:
    prefix = f"{STAGE_PREFIX}{index}.ffn.experts."
    return [
        MatrixStack(
            f"blk.{index}.ffn_{role}_exps.weight",
            [f"{prefix}{expert}.{matrix}" for expert in range(stage.experts)],
            _expert_shape(stage.config, matrix),
        )
        for matrix, role in _EXPERT_MATRICES.items()
    ]


def _is_sliced(entry: TensorEntry, weights: dict[str, Weight]) -> bool:
    prefix = entry.source.removesuffix("weight")
    return prefix.endswith(".wo_a.") and f"{prefix}slice.0.weight" in weights


def _output_slices(stage: StageSettings, entry: TensorEntry) -> MatrixStack:
    prefix, groups = entry.source.removesuffix("weight"), stage.config.count("o_groups")
    names = [f"{prefix}slice.{group}" for group in range(groups)]
    return MatrixStack(entry.source, names, (entry.shape[0] // groups, entry.shape[1]))


def _root_entries(
    stage: StageSettings, block: BlockSettings, weights: dict[str, Weight], stages: int
) -> Iterator[TensorEntry]:
    """Lists the tensors that belong to the drafter as a whole, and not to one stage."""
    width, first, last = (
        stage.config.count("hidden_size"),
        f"{STAGE_PREFIX}0.",
        f"{STAGE_PREFIX}{stages - 1}.",
    )
    embed, head = ("embed", "head") if stage.single_pass else ("markov_w1", "markov_w2")
    rank = markov_rank(weights.get(f"{last}markov_head.{embed}.weight"))
    for source, name, shape in (
        (f"{first}main_proj", "fc", (width, len(block.taps.layers) * width)),
        (f"{first}main_norm", "enc.output_norm", (width,)),
        (f"{last}norm", "output_norm", (width,)),
        (f"{last}markov_head.{embed}", "markov_w1", (block.vocabulary_size, rank)),
        (f"{last}markov_head.{head}", "markov_w2", (block.vocabulary_size, rank)),
        (f"{last}confidence_head.proj", "conf_proj", (1, width + rank)),
    ):
        yield TensorEntry(f"{source}.weight", f"{name}.weight", shape)
    if not stage.single_pass:
        yield from _mixer_entries(f"{last}hc_head", "output_hc", width, outputs=STREAM_COPIES, parts=1)


def _mixer_entries(source: str, name: str, width: int, *, outputs: int, parts: int) -> list[TensorEntry]:
    """Lists the tensors of one hyper-connection, which mixes the copies of the residual stream."""
    shapes = {"fn": (outputs, STREAM_COPIES * width), "base": (outputs,), "scale": (parts,)}
    return [TensorEntry(f"{source}_{part}", f"{name}_{part}.weight", shape) for part, shape in shapes.items()]


def _stage_entries(stage: StageSettings, index: int) -> list[TensorEntry]:
    count, prefix, block = stage.config.count, f"{STAGE_PREFIX}{index}.", f"blk.{index}."
    width, heads, head_size = count("hidden_size"), count("num_attention_heads"), count("head_dim")
    query_rank, groups = count("q_lora_rank"), count("o_groups")
    output_rank = groups * count("o_lora_rank")
    weights = [
        ("attn_norm", "attn_norm", (width,)),
        ("attn.wq_a", "attn_q_a", (query_rank, width)),
        ("attn.q_norm", "attn_q_a_norm", (query_rank,)),
        ("attn.wq_b", "attn_q_b", (heads * head_size, query_rank)),
        ("attn.wkv", "attn_kv", (head_size, width)),
        ("attn.kv_norm", "attn_kv_a_norm", (head_size,)),
        ("attn.wo_a", "attn_output_a", (output_rank, heads * head_size // groups)),
        ("attn.wo_b", "attn_output_b", (width, output_rank)),
        ("ffn_norm", "ffn_norm", (width,)),
        ("ffn.gate", "ffn_gate_inp", (stage.experts, width)),
        *(
            (
                f"ffn.shared_experts.{matrix}",
                f"ffn_{role}_shexp",
                _expert_shape(stage.config, matrix, count("n_shared_experts")),
            )
            for matrix, role in _EXPERT_MATRICES.items()
        ),
    ]
    entries = [
        TensorEntry(f"{prefix}{source}.weight", f"{block}{name}.weight", shape)
        for source, name, shape in weights
    ]
    entries += [
        TensorEntry(f"{prefix}attn.attn_sink", f"{block}attn_sinks.weight", (heads,)),
        TensorEntry(f"{prefix}ffn.gate.bias", f"{block}exp_probs_b.bias", (stage.experts,)),
    ]
    # Each copy of the stream has a weight to read it, one to write it, and one to mix it with each copy.
    outputs = (2 + STREAM_COPIES) * STREAM_COPIES
    for mixer in ("hc_attn", "hc_ffn"):
        entries += _mixer_entries(prefix + mixer, block + mixer, width, outputs=outputs, parts=3)
    return entries
