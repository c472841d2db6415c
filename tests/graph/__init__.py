"""Tests of our own graph for drafters."""
