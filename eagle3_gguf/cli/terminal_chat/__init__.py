"""The interactive conversation behind `eagle3-gguf chat`."""
