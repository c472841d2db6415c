"""Readers of Hugging Face checkpoints and of GGUF files, on this machine or on the hub."""
