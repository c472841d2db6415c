"""From messages to a prompt, from an answer to its reasoning and tool calls, and the terminal chat."""
