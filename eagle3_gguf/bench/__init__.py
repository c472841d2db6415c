"""Plain decoding, ours and llama-server, side by side."""
