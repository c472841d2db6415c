"""Defines the one exception that callers need to catch, and a special case of it."""


class Eagle3Error(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class HubError(Eagle3Error):
    """Hugging Face did not answer, or did not give what was asked for."""
