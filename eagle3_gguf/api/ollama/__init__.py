"""Ollama's API, translated onto chat and completion requests."""
