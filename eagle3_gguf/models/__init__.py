"""Turns checkpoints into GGUF files, in the download cache or where `convert` is told."""
