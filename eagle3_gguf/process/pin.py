"""The one release of llama-cpp-python that this package runs on."""

PINNED_VERSION = "0.3.38"
