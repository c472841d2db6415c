"""The forms in which models write tool calls: one file for each, with its grammar and its reader."""
