"""The command line. Each command has a file, which turns its flags into calls to the other packages."""
