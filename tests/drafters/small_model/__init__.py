"""These tests cover `eagle3_gguf.drafters.small_model`."""
