"""A target's own multi-token prediction head: one more layer, which reads the target's final state."""

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.targets.mtp import head_prefix
from eagle3_gguf.drafters.kind import DrafterKind, DrafterSizes
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import FINAL_STATE, TargetContext

# Their heads' caches can't share part of a lane, so they draft chains.
_WITHOUT_BRANCHES = ("glm5-next", "qwen4exp")
# Their graphs take several heads, and the others' abort. The first head then drafts every depth.
_WITH_SEVERAL = ("hy_v3", "mimo2", "step35")
# The pinned llama.cpp has an MTP graph for these. Others can carry the layers too.
ARCHITECTURES = (
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "mellum",
    "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "xing4_0", *_WITHOUT_BRANCHES, *_WITH_SEVERAL,
)  # fmt: skip
# Tensors that llama.cpp loads a head without, and then aborts.
_ALSO_NEEDED = {
    "deepseek2": ("attn_q_a", "attn_k_b", "ffn_gate_inp"),
    "mimo2": ("attn_qkv", "ffn_gate", "ffn_up", "ffn_down"),
}


def _is_usable(header: GgufHeader) -> bool:
    architecture, prefix = header.architecture, head_prefix(header)
    needed = ("nextn.eh_proj", "nextn.enorm", "nextn.hnorm", *_ALSO_NEEDED.get(architecture, ()))
    return (
        architecture in ARCHITECTURES
        and all(f"{prefix}{name}.weight" in header.tensors for name in needed)
        and (header.count("nextn_predict_layers") == 1 or architecture in _WITH_SEVERAL)
    )


def _check(target: TargetFacts, head: GgufHeader) -> None:
    if not _is_usable(head):
        raise Eagle3Error(
            f"{head.name} has an MTP head that is incomplete, or of a kind that the pinned llama.cpp cannot "
            "run. Leave -md out."
        )
    target.check_head(head)


def _make(
    model: LlamaModel, target: TargetContext, sizes: DrafterSizes
) -> WholeTextDrafter[LlamaDraftContext]:
    if model.final_width != target.model.final_width:
        raise TargetFacts.from_header(target.model.header).mismatch(model.header.name, "their states differ")
    branches = model.header.architecture not in _WITHOUT_BRANCHES
    sizes = sizes if branches else sizes._replace(width=1)
    context = LlamaDraftContext(
        model, target, **context_sizes(sizes), state_width=model.final_width, of_head=True
    )
    context.can_share = branches
    return WholeTextDrafter(context, width=sizes.width, window=sizes.window)


KIND = DrafterKind(
    recognises=lambda _, as_head: as_head,
    check=_check,
    taps=lambda _: [FINAL_STATE],
    make=_make,
    spec_type=lambda _: "draft-mtp",
    is_held_by=_is_usable,
)
