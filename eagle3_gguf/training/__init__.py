"""This package trains a drafter for a GGUF: it collects the target's answers, fits a layer, and exports it."""
