"""These tests cover `eagle3_gguf.drafters.assistant`."""
