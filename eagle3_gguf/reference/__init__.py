"""This package holds the slow, simple torch models that converted drafters are checked against."""
