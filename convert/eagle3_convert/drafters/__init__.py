"""Holds what the conversions of all kinds of drafter have in common."""
