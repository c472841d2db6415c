"""Decides, in each round, how far to draft and how much of the draft to verify."""
