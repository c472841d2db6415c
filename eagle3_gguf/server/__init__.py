"""The HTTP server. It leaves requests and replies to `api`, and generation to `Engine`."""
