"""Works out from a model's header which weights a pass reads, and how many bytes they come to."""

import numpy as np

from eagle3_convert.readers.gguf_header import GgufHeader, GgufTensor


def multiplied_weights(header: GgufHeader) -> dict[str, GgufTensor]:
    """Returns the matrices that a pass multiplies by. An embedding is one only if it is also the head."""
    head = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    return {
        name: tensor
        for name, tensor in header.tensors.items()
        if len(tensor.shape) > 1 and name.endswith(".weight") and (name == head or "embd." not in name)
    }


def _per_layer(header: GgufHeader, key: str) -> float:
    """Returns a count from the header. If each layer has its own, this is the mean of those above 0."""
    counts = np.atleast_1d(header.get(f"{header.architecture}.{key}", 0))
    return float(counts.sum() / max(np.count_nonzero(counts), 1))


def bytes_read(header: GgufHeader, tokens: int) -> float:
    """Returns the bytes of weights that a pass is expected to read. It reads each chosen expert once."""
    experts, used = (_per_layer(header, key) for key in ("expert_count", "expert_used_count"))
    unchosen = (1 - used / experts) ** tokens if 0 < used <= experts else 0.0
    return sum(
        (tensor.end - tensor.offset) * (1 - unchosen * ("_exps." in name))
        for name, tensor in multiplied_weights(header).items()
    )
