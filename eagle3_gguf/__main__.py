"""Runs the `eagle3-gguf` command as `python -m eagle3_gguf`."""

from eagle3_gguf.cli.main import main

main()
