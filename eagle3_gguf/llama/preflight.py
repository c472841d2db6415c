"""Checks on GGUF headers, for the mistakes that llama.cpp answers by aborting the process."""

import math

from eagle3_convert.assistant.facts import ASSISTANT_ARCHITECTURE
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.conversion import MAX_LAYERS
from eagle3_convert.targets.facts import header_tokens

_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")


def require(holds: bool, header: GgufHeader, problem: str) -> None:
    if not holds:
        raise Eagle3Error(f"{header.name} cannot be run: {problem}. Convert or download it again.")


def check_model(header: GgufHeader) -> None:
    """Refuses a file of any kind that would abort llama.cpp as it loads."""
    tokens, architecture = header_tokens(header), header.architecture
    # As llama.cpp reads them: up to a zero byte, and numbered if empty.
    names = {token.partition(b"\0")[0] or b"[EMPTY_%d]" % id for id, token in enumerate(tokens)}
    require(len(names) == len(tokens), header, "its vocabulary repeats a token")
    blocks = header.count("block_count")
    require(1 <= blocks <= MAX_LAYERS, header, f"its block_count is {blocks}, not 1 to {MAX_LAYERS}")
    has_own_layers = header.count("nextn_predict_layers", 0) < blocks
    require(
        has_own_layers or architecture == ASSISTANT_ARCHITECTURE,
        header,
        "all its layers are prediction layers",
    )
    scaling = header.text(f"{architecture}.rope.scaling.type") or "none"
    require(scaling in _ROPE_SCALINGS, header, f"its RoPE scaling {scaling!r} is unknown")
    epsilon = header.get(f"{architecture}.attention.layer_norm_rms_epsilon", 0.0)
    require(isinstance(epsilon, float) and 0 <= epsilon < math.inf, header, f"its norm epsilon is {epsilon}")
    heads, kv_heads = (header.get(f"{architecture}.attention.head_count{end}") for end in ("", "_kv"))
    if isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads:
        require(heads % kv_heads == 0, header, f"its {heads} heads don't divide by {kv_heads} KV heads")
    if (embedding := header.tensors.get("token_embd.weight")) is not None:
        covered = len(embedding.shape) == 2 and embedding.shape[0] >= len(tokens)
        require(covered, header, f"its token_embd.weight has no row for some of its {len(tokens)} tokens")
