"""Drafters propose scored continuations, and know nothing of costs."""
