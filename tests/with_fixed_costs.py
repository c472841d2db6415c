"""The command, planning as the tests' own engines do, so that what it drafts does not hang on a timing."""

from eagle3_gguf.cli.main import main
from eagle3_gguf.decoding.planning import saved_costs
from support import FixedCosts

if __name__ == "__main__":
    saved_costs.CostModel, saved_costs.BUDGET_SECONDS = FixedCosts, 0
    main()
