"""Reads the parts of a Llama-style transformer that targets and drafters have in common."""
