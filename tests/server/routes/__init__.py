"""Tests of the routes of each protocol."""
