"""This package has typed wrappers of llama.cpp's models, contexts, samplers and devices."""
