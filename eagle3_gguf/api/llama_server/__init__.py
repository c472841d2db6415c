"""llama-server's own /completion and /infill, as translations onto completion requests."""
