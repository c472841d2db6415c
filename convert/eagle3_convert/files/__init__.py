"""Reads and writes files safely, within stated limits."""
