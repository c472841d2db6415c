"""This module predicts the cost of each size of pass from a model's header, until passes have been timed."""

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.decoding.planning.cost_curve import RESHAPE, ROUGH_COSTS
from eagle3_gguf.models.pass_size import bytes_read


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
