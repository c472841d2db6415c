"""Runs the command with the fixed costs of the tests' own engines, so that its drafts depend on no timing."""

import sys
from pathlib import Path

from eagle3_gguf.cli.main import main
from eagle3_gguf.decoding.planning import saved_costs

sys.path.append(str(Path(__file__).parents[2]))  # the checkout, for tests.support

from tests.support.fixed_costs import FixedCosts

if __name__ == "__main__":
    saved_costs.CostModel, saved_costs.BUDGET_SECONDS = FixedCosts, 0
    main()
