"""One file for each command. The work is done elsewhere."""
