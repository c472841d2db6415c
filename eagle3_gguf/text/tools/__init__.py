"""Tool calls: the syntax of each format as data, and the one grammar and parser that follow from it."""
