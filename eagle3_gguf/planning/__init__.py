"""Decides, each round, how far to draft and how much of it to verify."""
