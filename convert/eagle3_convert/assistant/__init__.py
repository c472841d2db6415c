"""Converts and describes the assistants of Gemma 4, which draft from their target's KV cache."""
