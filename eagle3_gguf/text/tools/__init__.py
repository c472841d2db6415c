"""The formats in which models write tool calls. Each has a file with its grammar and its parser."""
