"""The only code that touches llama_cpp. Importing any of its modules loads the native library."""

PINNED_VERSION = "0.3.38"
