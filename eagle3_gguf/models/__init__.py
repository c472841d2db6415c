"""Turns checkpoints into GGUF files, and lists and removes the models on this machine."""
