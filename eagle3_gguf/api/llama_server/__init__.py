"""llama-server's own protocol: /completion and /infill, as translations onto completions, and /tokenize."""
