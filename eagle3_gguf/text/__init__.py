"""Turns messages into tokens, and an answer's text into reasoning, content and tool calls."""
