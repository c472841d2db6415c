"""EAGLE-3 drafters: one layer that reads the target's hidden states, and then its own."""
