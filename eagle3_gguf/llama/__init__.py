"""Typed wrappers of llama.cpp's models, contexts, samplers and devices."""
