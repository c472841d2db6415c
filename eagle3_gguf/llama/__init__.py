"""The only code that touches llama_cpp. Nearly all its modules load the native library."""

PINNED_VERSION = "0.3.38"
