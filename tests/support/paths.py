"""The root of the checkout, for tests that copy or run the project's own files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
