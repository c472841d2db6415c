"""Converts target models, and describes them to their drafters."""
