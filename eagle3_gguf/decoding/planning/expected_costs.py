"""This module predicts the cost of each size of pass from a model's header, until passes have been timed."""

import numpy as np

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.decoding.planning.cost_curve import RESHAPE, ROUGH_COSTS
from eagle3_gguf.kernels.coverage import multiplied_weights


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


def expected_costs(header: GgufHeader) -> list[float]:
    """Returns the costs that a `CostCurve` should start from.

    In a mixture, a draft token also costs the experts that no other token of the pass has chosen. A large
    mixture has time for few passes at start-up, and relies on this.
    """
    plain = bytes_read(header, 1) or 1
    return [
        rough if size == RESHAPE else max(rough, bytes_read(header, size) / plain)
        for size, rough in enumerate(ROUGH_COSTS)
    ]
