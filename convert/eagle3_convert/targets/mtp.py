"""Finds the multi-token prediction (MTP) head in a model's GGUF."""

from eagle3_convert.readers.gguf_header import GgufHeader


def head_prefix(header: GgufHeader) -> str | None:
    """Returns the prefix of the MTP head's tensor names, or None if the file has no head.

    The tensors are checked because many files count the head among their layers but leave it out.
    """
    blocks, heads = (
        header.get(f"{header.architecture}.{key}") for key in ("block_count", "nextn_predict_layers")
    )
    if type(blocks) is not int or type(heads) is not int or heads < 1:
        return None
    prefix = f"blk.{blocks - heads}."
    return prefix if f"{prefix}nextn.eh_proj.weight" in header.tensors else None


def is_only_a_head(header: GgufHeader) -> bool:
    """Tells whether the file holds an MTP head without the model's own layers."""
    return head_prefix(header) is not None and not any(name.startswith("blk.0.") for name in header.tensors)
