"""Gemma 4's assistant as the drafter: a few layers that attend to the target's own KV cache."""
