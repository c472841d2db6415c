"""A cost model that makes the planner draft as it would on a GPU."""

import math

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.decisions import Costs


class GpuCosts(CostModel):
    """Assumes that a pass costs nearly the same at any size, and that building a new graph adds a tenth."""

    last_size = 0

    def costs(self, context: int, *, may_insist: bool = True) -> Costs:
        verify = [math.inf, *(1 + 0.004 * more for more in range(MAX_PASS))]
        return Costs(verify, [0.05] * MAX_DEPTH, 0.1, self.last_size)

    def in_units(self, seconds: float) -> None:
        return None

    def time_pass(self, size: int, seconds: float) -> None:
        self.last_size = size
