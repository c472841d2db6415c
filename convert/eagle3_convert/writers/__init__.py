"""Writers of GGUF files."""
