"""Reads Hugging Face checkpoints and GGUF files, on this machine or on the hub."""
