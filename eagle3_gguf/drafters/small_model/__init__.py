"""An ordinary small model as the drafter. Its vocabulary need not be the target's."""
