"""Slow, plain torch models that the converted drafters are checked against."""
