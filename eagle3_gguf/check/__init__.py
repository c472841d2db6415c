"""The `check` command: whether a drafter suits its target, what it gains, and what would mend it."""
