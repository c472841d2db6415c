"""Gives the planner the cost curves of typical machines, so that no test depends on a timing."""

import math

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.decisions import Costs

# Each curve gives the cost of a pass over n tokens.
CURVES = {
    "flat": lambda n: 1 + 0.004 * (n - 1),  # a GPU
    "linear": lambda n: 1 + 0.6 * (n - 1),  # llama.cpp's CPU kernels
    "stepped": lambda n: 1 if n == 1 else 0.8 + 0.5 * math.ceil(n / 8),  # Metal
    "steep": lambda n: n**0.95,  # a mixture of experts
    "ours": lambda n: max(0.93 + 0.07 * n, 0.27 * n),
}


def costs_of(curve, draft=0.05, **others):
    return Costs([math.inf, *map(CURVES[curve], range(1, MAX_PASS + 1))], [draft] * MAX_DEPTH, **others)


class FixedCosts(CostModel):
    """A cost model that ignores the clock. A test chooses its curve by setting `curve`."""

    curve = "flat"

    def costs(self, context, may_insist=True):
        return costs_of(self.curve)

    def in_units(self, seconds):
        return None

    def time_pass(self, size, seconds):
        pass
