"""Defines the one exception that callers need to catch."""


class Eagle3Error(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""
