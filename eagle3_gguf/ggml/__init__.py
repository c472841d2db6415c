"""Calls into ggml itself, which llama-cpp-python does not bind."""
