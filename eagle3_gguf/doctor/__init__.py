"""This package implements the `doctor` command, which reports what this installation can do."""
