"""An EAGLE-3 drafter is one layer that reads the target's hidden states, and then its own."""
