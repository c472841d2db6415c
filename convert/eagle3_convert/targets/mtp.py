"""Finds the multi-token prediction (MTP) head in a model's GGUF."""

from eagle3_convert.readers.gguf_header import GgufHeader


def head_prefix(header: GgufHeader) -> str | None:
    """Of its tensors. Many files count the head among their layers and leave it out."""
    blocks, heads = (
        header.get(f"{header.architecture}.{key}") for key in ("block_count", "nextn_predict_layers")
    )
    if type(blocks) is not int or type(heads) is not int or heads < 1:
        return None
    prefix = f"blk.{blocks - heads}."
    return prefix if f"{prefix}nextn.eh_proj.weight" in header.tensors else None


def is_only_a_head(header: GgufHeader) -> bool:
    return head_prefix(header) is not None and not any(name.startswith("blk.0.") for name in header.tensors)
