"""Decides which MTP heads the pinned llama.cpp can run."""

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.targets.mtp import head_prefix

# The KV caches of these heads cannot share part of a lane, so they draft only chains.
WITHOUT_BRANCHES = ("glm5-next", "qwen4exp")
# Only these graphs accept a file with several heads. The first head then drafts every depth.
_WITH_SEVERAL = ("hy_v3", "mimo2", "step35")
# The pinned llama.cpp has an MTP graph for these architectures. Others can carry the layers too.
MTP_ARCHITECTURES = (
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "mellum",
    "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "xing4_0", *WITHOUT_BRANCHES, *_WITH_SEVERAL,
)  # fmt: skip
# llama.cpp loads a head that lacks these tensors, and then aborts.
_ALSO_NEEDED = {
    "deepseek2": ("attn_q_a", "attn_k_b", "ffn_gate_inp"),
    "mimo2": ("attn_qkv", "ffn_gate", "ffn_up", "ffn_down"),
}


def has_usable_head(header: GgufHeader) -> bool:
    architecture, prefix = header.architecture, head_prefix(header)
    needed = ("nextn.eh_proj", "nextn.enorm", "nextn.hnorm", *_ALSO_NEEDED.get(architecture, ()))
    return (
        architecture in MTP_ARCHITECTURES
        and all(f"{prefix}{name}.weight" in header.tensors for name in needed)
        and (header.count("nextn_predict_layers") == 1 or architecture in _WITH_SEVERAL)
    )


def check_mtp_target(target: TargetFacts, head: GgufHeader) -> None:
    """Refuses a head that llama.cpp cannot run, or that belongs to another target."""
    if not has_usable_head(head):
        raise Eagle3Error(
            f"{head.name} has an MTP head that is incomplete, or of a kind that the pinned llama.cpp cannot "
            "run. Leave -md out."
        )
    target.check_head(head)
