"""This package trains a drafter: it collects the target's answers, fits a layer, and exports it."""
