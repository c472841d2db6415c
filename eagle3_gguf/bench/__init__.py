"""This package implements the `bench` command, which compares plain decoding, drafting and llama-server."""
