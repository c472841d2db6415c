"""These tests cover `eagle3_gguf.server`."""
