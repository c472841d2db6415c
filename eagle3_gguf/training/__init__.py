"""Trains a drafter for a GGUF: collect the target's answers, fit a layer to them, and export it."""
