"""Translates each client protocol onto one service. It knows nothing of HTTP or of `Engine`."""
