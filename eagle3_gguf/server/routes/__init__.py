"""The server's routes, with a file for each protocol."""
